// The server's API.

export class Refusal extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

async function send(path, key, options) {
  const response = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({}));
    throw new Refusal(error ?? { message: `The server answered with status ${response.status}.` });
  }
  return response;
}

export async function describeModel(key) {
  const { data } = await (await send("v1/models", key)).json();
  return data[0];
}

/** Yields the chunks of an answer, and throws unless it comes to its end. */
export async function* streamAnswer(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  const response = await send("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unfinished + read.value).split("\n\n");
    unfinished = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(chunk.error);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the answer did.");
}
