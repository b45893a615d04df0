// What the model is sent of a conversation. Turns are dropped many at a time, because each
// drop changes the prompt's start, and so costs a whole prefill.

const FULL = 0.875; // Of the context. Beyond it, a reply would have little room.
const AFTER_DROP = 0.6;
const IMAGE_CHARACTERS = 2000; // A guess, which a second refusal corrects.

const size = ({ content, images = [] }) => content.length + IMAGE_CHARACTERS * images.length + 20;

// The first message to send, so that at most `share` of those from `start` on is kept.
function shorten(messages, start, share) {
  let excess = (1 - share) * messages.slice(start).reduce((sum, message) => sum + size(message), 0);
  for (; excess > 0 && start + 2 < messages.length; start += 2) {
    excess -= size(messages[start]) + size(messages[start + 1]);
  }
  return start;
}

// Goes on from where the model's last reply began, unless that filled the context.
export function firstToSend(messages, model) {
  const last = messages.at(-2);
  if (!last || last.model !== model?.name) return 0;
  const { content, reasoning, skipped, usage } = last;
  // Most templates leave out earlier reasoning.
  const used = usage ? usage.prompt + (usage.completion * content.length) / (content.length + reasoning.length || 1) : 0;
  const limit = model.context_length;
  return used > FULL * limit ? shorten(messages, skipped, (AFTER_DROP * limit) / used) : skipped;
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
