// One episode, turn by turn.

// The header lines that the collector puts between messages. Other bracketed lines are the model's own.
const HEADER =
  /(?:^|\n\n)\[(system|developer|user|assistant|tool|function|ipython|environment|observation|history replaced by)\]\n/;

/** Text of a single message has no header, and gets `role`. */
function messagesOf(text, role) {
  const [before, ...parts] = text.split(HEADER);
  if (before || parts.length < 4) return [{ role, text }];
  return parts.flatMap((part, i) => (i % 2 ? [] : { role: part, text: parts[i + 1] }));
}

/** The response's messages, with the policy's own numbered. */
function turnsOf(episode) {
  const messages = messagesOf(episode.response, "assistant");
  let turn = 0;
  for (const message of messages) if (message.role === "assistant") message.turn = ++turn;
  return messages;
}

const turnCount = (episode) => (episode.turns ??= turnsOf(episode).filter(({ turn }) => turn).length);

/** `pattern` has one group, around all of it, so that `split` keeps the matches. */
function highlighted(text, pattern) {
  return pattern ? text.split(pattern).map((part, i) => (i % 2 ? element("mark", {}, part) : part)) : [text];
}

const dropTag = (reason) => reason && element("span", { class: "tag dropped" }, reason);

function showTranscript(episode, pattern) {
  const pane = byId("transcript");
  if (!episode) return pane.replaceChildren(element("p", { class: "empty" }, "No episode to show."));
  const block = ({ role, text, turn }) =>
    element(
      "article",
      { "data-role": role },
      element("h3", {}, role, turn && turnCount(episode) > 1 && ` · turn ${turn}`),
      element("pre", {}, highlighted(text, pattern)),
    );
  pane.replaceChildren(
    element(
      "div",
      { class: "facts" },
      element("b", {}, `Episode ${episode.id}`),
      element(
        "span",
        { class: "quiet" },
        `step ${episode.step} · group ${episode.group} · ${episode.source}`,
      ),
      dropTag(episode.dropped),
      element(
        "b",
        { class: "last" },
        episode.reward === null ? "not scored" : `reward ${formatted(episode.reward)}`,
      ),
    ),
    ...[...messagesOf(episode.prompt, "prompt"), ...turnsOf(episode)].map(block),
  );
  pane.scrollTop = 0;
  pane.querySelector("mark")?.scrollIntoView({ block: "nearest" });
}
