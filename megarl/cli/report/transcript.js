// One episode, turn by turn.

const turnCount = (episode) => episode.messages.filter(({ turn }) => turn).length;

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
  const scores = Object.entries(episode.scores).map(([name, score]) => [`${name} score`, formatted(score)]);
  const details = [...scores, ...Object.entries(episode.facts)].map(([label, text]) => [
    element("dt", {}, label),
    element("dd", {}, highlighted(text, pattern)),
  ]);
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
    ...(details.length ? [element("dl", {}, details.flat())] : []),
    ...episode.messages.map(block),
  );
  pane.scrollTop = 0;
  // Only the pane scrolls. `scrollIntoView` would move the page too, and the search box off a phone's screen.
  const match = pane.querySelector("pre mark");
  const below = match ? match.getBoundingClientRect().bottom - pane.getBoundingClientRect().bottom : 0;
  if (below > 0) pane.scrollTop = below + pane.clientHeight / 2;
}
