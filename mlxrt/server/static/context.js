// What the model is sent of a conversation. Turns are dropped many at a time, because each
// drop changes the prompt's start, and so costs a whole prefill.

const FULL = 0.875; // Of the context. Beyond it, a reply would have little room.
const AFTER_DROP = 0.6;
const IMAGE_CHARACTERS = 2000; // A guess, which a second refusal corrects.

const size = ({ content, images = [] }) => content.length + IMAGE_CHARACTERS * images.length + 20;
const total = (messages) => messages.reduce((sum, message) => sum + size(message), 0);

// The first message to send, so that at most `share` of those from `start` on is kept.
function shorten(messages, start, share) {
  let excess = (1 - share) * total(messages.slice(start));
  for (; excess > 0 && start + 2 < messages.length; start += 2) {
    excess -= size(messages[start]) + size(messages[start + 1]);
  }
  return start;
}

// What limits a prompt. The memory is known only while the model is loaded.
export const roomOf = (model) => ({ context: model?.context_length, memory: model?.stats?.memory_limit });

// A limit that is unknown, then or now, may have grown too.
const isNoLarger = (room, before) => room.context <= before?.context && room.memory <= before?.memory;

// Goes on from where the model's last reply began, or from the start if the server now has more room.
// Either way, a prompt that would fill the context is shortened.
export function firstToSend(messages, model) {
  const last = messages.at(-2);
  if (!last || last.model !== model?.name) return 0;
  const { content, reasoning, skipped, room, usage } = last;
  const start = isNoLarger(roomOf(model), room) ? skipped : 0;
  if (!usage) return start;
  // Most templates leave out earlier reasoning.
  const answerShare = content.length / (content.length + reasoning.length || 1);
  const counted = usage.prompt + usage.completion * answerShare;
  const used = (counted * total(messages.slice(start, -1))) / total(messages.slice(skipped, -1));
  const limit = model.context_length;
  return used > FULL * limit ? shorten(messages, start, (AFTER_DROP * limit) / used) : start;
}

// Where to begin after a refusal: still `start` if leaving out turns cannot help.
export function firstAfter(refusal, messages, start) {
  if (!["context_length_exceeded", "insufficient_memory"].includes(refusal.code)) return start;
  const [, tokens = 1, limit = 1] = refusal.message.match(/(\d+) tokens > (\d+)/) ?? [];
  return shorten(messages, start, (AFTER_DROP * limit) / tokens);
}

export function toWire({ role, content, reasoning, images = [] }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return {
    role,
    content: parts.length ? [...parts, { type: "text", text: content }] : content,
    ...(reasoning && { reasoning_content: reasoning }),
  };
}
