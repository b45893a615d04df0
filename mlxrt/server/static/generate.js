// Gets one reply from the server, and writes it into its message as it comes.

import { streamChat } from "./api.js";
import { firstAfter, firstToSend, toWire } from "./context.js";

export const hasText = ({ content, reasoning }) => Boolean(content || reasoning);

// Yields after each event, with the prompt's progress if it told any.
// Old turns are left out until the server takes the prompt.
export async function* generate(reply, history, model, signal) {
  reply.skipped = firstToSend(history, model);
  for (;;) {
    try {
      const messages = history.slice(reply.skipped).map(toWire);
      return yield* stream(reply, { model: reply.model, messages, ...model?.chat_sampling }, signal);
    } catch (error) {
      const start = firstAfter(error, history, reply.skipped);
      if (start === reply.skipped || hasText(reply)) throw error;
      reply.skipped = start;
    }
  }
}

async function* stream(reply, body, signal) {
  let firstAt = 0;
  for await (const event of streamChat(body, signal)) {
    const [choice] = event.choices;
    reply.content += choice?.delta?.content ?? "";
    reply.reasoning += choice?.delta?.reasoning_content ?? "";
    if (choice?.finish_reason) reply.end = choice.finish_reason === "length" ? "length" : "stop";
    if (choice?.stop_reason === "repetition") reply.end = "repeated";
    if (hasText(reply)) firstAt ||= performance.now();
    if (event.usage) {
      const { prompt_tokens: prompt, completion_tokens: completion, prompt_tokens_details: details } = event.usage;
      const seconds = (performance.now() - firstAt) / 1000;
      reply.usage = { prompt, cached: details?.cached_tokens ?? 0, completion };
      if (completion > 1 && firstAt && seconds > 0) reply.rate = (completion - 1) / seconds;
    }
    yield event.prompt_progress;
  }
}
