// News between the tabs that have this page open.

// The number is the stored format's: a tab of another release could not read this one's news.
const channel = new BroadcastChannel("mlxrt.v2");

// Tells every other tab.
export function tell(topic, news) {
  channel.postMessage({ topic, news });
}

export function listen(topic, listener) {
  channel.addEventListener("message", ({ data }) => {
    if (data.topic === topic) listener(data.news);
  });
}
