// A tool loop of two steps with `store: false`, for test_programs.py. It prints what the SDK saw.

import { createOpenAI } from "@ai-sdk/openai";
import * as ai from "ai";
import { z } from "zod";

const { url, key, way, steering } = JSON.parse(process.env.GIVEN);
const requests = [];
let calls = 0;

// The model is random, so biases spell its replies.
function steered(address, options) {
  const body = { ...JSON.parse(options.body), ...steering[requests.length] };
  requests.push(body);
  return fetch(address, { ...options, body: JSON.stringify(body) });
}

const feed = ai.tool({
  description: "Feed a pet.",
  inputSchema: z.object({ kind: z.enum(["cat", "dog"]) }),
  execute: async () => `fed ${++calls}`,
});
const result = await ai[way]({
  model: createOpenAI({ baseURL: `${url}/v1`, apiKey: key, fetch: steered })("thinker"),
  prompt: "Feed the pet.",
  tools: { feed },
  maxOutputTokens: 200,
  stopWhen: ai.stepCountIs(2),
  prepareStep: ({ stepNumber }) => ({ toolChoice: stepNumber ? "auto" : "required" }),
  providerOptions: { openai: { store: false, parallelToolCalls: false } },
  experimental_telemetry: { isEnabled: false },
});
const steps = await result.steps;
console.log(
  JSON.stringify({
    reasoning: steps.map((step) => step.reasoningText),
    text: await result.text,
    warnings: steps.flatMap((step) => step.warnings ?? []),
    lastRequest: requests.at(-1),
    calls,
  }),
);
