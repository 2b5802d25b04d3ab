// Shows one episode's messages. An agent's episode may branch into a tree.

const turnCount = (episode) => episode.messages.filter(({ turn }) => turn).length;

/** `pattern` is wrapped in one capture group, so that `split` keeps the matches. */
function highlighted(text, pattern) {
  return pattern ? text.split(pattern).map((part, i) => (i % 2 ? element("mark", {}, part) : part)) : [text];
}

/** A message's piece is text, or names an image that the page may hold. */
function shown(piece, pattern) {
  if (!piece.image) return highlighted(piece, pattern);
  const src = byId(`image-${piece.image}`)?.textContent;
  if (src) return element("img", { src, alt: `The image ${piece.image}` });
  return element("span", { class: "tag" }, `Not in this report: episode_images/${piece.image}`);
}

const dropTag = (reason) => reason && element("span", { class: "tag dropped" }, reason);

/** Maps a message's index to its children's indices. Root messages are under -1. */
function childrenOf(messages) {
  const children = new Map();
  messages.forEach(({ parent }, index) => {
    const known = Number.isInteger(parent) && parent >= 0 && parent < index;
    const key = known ? parent : parent === null ? -1 : index - 1;
    children.set(key, [...(children.get(key) ?? []), index]);
  });
  return children;
}

/** Renders the messages after `index`: the unbranched chain first, then one section for each branch. */
function renderFrom(index, children, block) {
  const blocks = [];
  let next = children.get(index) ?? [];
  while (next.length === 1) {
    blocks.push(block(next[0]));
    next = children.get(next[0]) ?? [];
  }
  const kind = index < 0 && !blocks.length ? "Conversation" : "Branch";
  const branch = (first, place) =>
    element(
      "details",
      { class: "branch", open: "" },
      element("summary", {}, `${kind} ${place + 1} of ${next.length}`),
      block(first),
      renderFrom(first, children, block),
    );
  return [...blocks, ...next.map(branch)];
}

function showTranscript(episode, pattern) {
  const pane = byId("transcript");
  if (!episode) return pane.replaceChildren(element("p", { class: "empty" }, "No episode to show."));
  const block = ({ role, text, turn, pieces }) =>
    element(
      "article",
      { "data-role": role },
      element("h3", {}, role, turn && turnCount(episode) > 1 && ` · turn ${turn}`),
      element("pre", {}, (pieces ?? [text]).flatMap((piece) => shown(piece, pattern))),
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
    ...renderFrom(-1, childrenOf(episode.messages), (index) => block(episode.messages[index])),
  );
  pane.scrollTop = 0;
  // Only the pane scrolls. `scrollIntoView` would move the page too, and the search box off a phone's screen.
  const match = pane.querySelector("pre mark");
  const below = match ? match.getBoundingClientRect().bottom - pane.getBoundingClientRect().bottom : 0;
  if (below > 0) pane.scrollTop = below + pane.clientHeight / 2;
}
