// The switch between the versions of a message, which Edit and Regenerate make.

import { element } from "./dom.js";

export class VersionSwitch {
  #earlier = element("button", { type: "button", ariaLabel: "Earlier version" });
  #place = element("span");
  #later = element("button", { type: "button", ariaLabel: "Later version" });
  node = element("div", { className: "versions changes" }, this.#earlier, this.#place, this.#later);
  #message;
  #switchTo;

  constructor(message, switchTo) {
    this.#message = message;
    this.#switchTo = switchTo;
  }

  draw(versions) {
    const index = versions.indexOf(this.#message);
    this.node.hidden = versions.length < 2;
    this.#place.dataset.place = `${index + 1} / ${versions.length}`;
    this.#aim(this.#earlier, versions[index - 1]);
    this.#aim(this.#later, versions[index + 1]);
  }

  focus() {
    this.node.querySelector(":enabled").focus();
  }

  #aim(button, version) {
    button.disabled = !version;
    button.onclick = () => this.#switchTo(version);
  }
}
