// A chat's messages on the page. A message keeps its view for as long as it is on show.

import { replyInProgress } from "./answering.js";
import { byId, element } from "./dom.js";
import { QuestionView } from "./question.js";
import { ReplyView } from "./reply.js";
import { VersionSwitch } from "./versions.js";

const FOLLOW_WITHIN_PX = 80;

export const scrollToEnd = () => (byId("scroller").scrollTop = byId("scroller").scrollHeight);

// Keeps the end in sight, if the reader was there.
function following(draw) {
  const scroller = byId("scroller");
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_WITHIN_PX;
  draw();
  // Scrolling would pull a button away between the press and the release.
  if (wasAtEnd && !scroller.matches(":active")) scrollToEnd();
}

export class ThreadView {
  node = element("div", { className: "turns" });
  #conversation;
  #rows = []; // { message, view, versions }, as they stand on the page.
  #busy = null; // The view of the reply in progress.
  #frame = 0;

  constructor(conversation) {
    this.#conversation = conversation;
  }

  draw() {
    if (this.#busy || this.#conversation.isAnswering) following(() => this.#drawRows());
    else this.#drawRows();
  }

  // Draws only the reply in progress, at most once a frame.
  drawReply(progress) {
    if (this.#busy && progress) this.#busy.progress = progress;
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      if (this.#busy && this.node.isConnected) following(() => this.#busy.draw(true));
    });
  }

  #drawRows() {
    const { id, record } = this.#conversation;
    const inProgress = record.message(replyInProgress(id)?.id);
    this.#arrange(record.thread(inProgress?.id));
    this.#busy = null;
    for (const { message, view, versions } of this.#rows) {
      if (message === inProgress) this.#busy = view;
      versions.draw(record.children(message.parent));
      if (message.role === "user") view.draw(record.editOf(message.id));
      else view.draw(message === inProgress);
    }
  }

  #arrange(thread) {
    let kept = 0;
    while (kept < thread.length && this.#rows[kept]?.message === thread[kept]) kept++;
    for (const { view } of this.#rows.splice(kept)) view.node.remove();
    for (const message of thread.slice(kept)) {
      const versions = new VersionSwitch(message, (version) => this.#switchTo(version));
      const View = message.role === "user" ? QuestionView : ReplyView;
      const view = new View(message, versions.node, this.#conversation);
      this.#rows.push({ message, view, versions });
      this.node.append(view.node);
    }
  }

  #switchTo(version) {
    this.#conversation.showVersion(version);
    this.#rows.find(({ message }) => message === version).versions.focus();
  }
}
