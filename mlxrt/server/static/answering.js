// The replies in progress in all tabs, each as { chat, id, model }.
//
// A tab says when its replies change, and answers roll calls, so that one which crashed is noticed.
// Web Locks would need a secure context, and a heartbeat needs timers, which hidden tabs slow down.
// A wrong guess loses nothing: two tabs that answer in one chat make two versions.

import { newId } from "./dom.js";
import { listen, tell } from "./tabs.js";

const CALL_MS = 1000;
const CALLS_TO_MISS = 3;
const thisTab = newId();
const own = new Map(); // By chat.
const otherTabs = new Map(); // { replies, missed }, by tab.
let onChange = () => {};

export function repliesInProgress() {
  const others = [...otherTabs.values()].flatMap(({ replies }) => replies);
  return [...own.values(), ...others];
}

export const replyInProgress = (chat) => repliesInProgress().find((reply) => reply.chat === chat);

export function announceStart(reply) {
  own.set(reply.chat, reply);
  announce();
}

export function announceEnd(chat) {
  own.delete(chat);
  announce();
}

function announce() {
  tell("answering", { tab: thisTab, replies: [...own.values()] });
}

// `listener` hears when another tab's replies begin or end.
export function watchReplies(listener) {
  onChange = listener;
}

function note({ tab, replies }) {
  const before = otherTabs.get(tab)?.replies ?? [];
  if (replies.length) otherTabs.set(tab, { replies, missed: 0 });
  else otherTabs.delete(tab);
  if (JSON.stringify(replies) !== JSON.stringify(before)) onChange();
}

function callRoll() {
  if (otherTabs.size) tell("roll call");
  for (const [tab, other] of otherTabs) {
    other.missed += 1;
    if (other.missed > CALLS_TO_MISS) note({ tab, replies: [] });
  }
}

listen("answering", note);
listen("roll call", announce);
tell("roll call");
setInterval(callRoll, CALL_MS);
