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

/** The number of the last model call at or below each message. */
function lastTurns(messages, children) {
  const last = messages.map(({ turn }) => turn ?? 0);
  for (let index = messages.length - 1; index >= 0; index--) {
    last[index] = largest([last[index], ...(children.get(index) ?? []).map((child) => last[child])]);
  }
  return last;
}

/**
 * Renders the conversation from the candidates `next` on. It follows the branch with the last call, unindented.
 * Each other branch is a section at the place where it leaves.
 */
function renderFrom(next, tree) {
  const blocks = [];
  while (next.length) {
    const main = next.reduce((a, b) => (tree.last[b] >= tree.last[a] ? b : a));
    for (const first of next.filter((index) => index !== main)) {
      const kind = tree.children.get(-1).includes(first) ? "Other conversation" : "Side branch";
      const summary = element("summary", {}, kind, tree.last[first] > 0 && `, to turn ${tree.last[first]}`);
      blocks.push(element("details", { class: "branch", open: "" }, summary, renderFrom([first], tree)));
    }
    blocks.push(tree.block(main));
    next = tree.children.get(main) ?? [];
  }
  return blocks;
}

function toolList(tools, pattern) {
  const summary = element("summary", {}, counted(tools.length, "tool"));
  return element("details", { class: "tools" }, summary, element("pre", {}, highlighted(tools.join("\n"), pattern)));
}

function showTranscript(episode, pattern) {
  const pane = byId("transcript");
  if (!episode) return pane.replaceChildren(element("p", { class: "empty" }, "No episode to show."));
  const children = childrenOf(episode.messages);
  const last = lastTurns(episode.messages, children);
  const scoredTurn = [...children.values()].some((each) => each.length > 1) ? largest(last) : null;
  const block = ({ role, text, turn, pieces, tools }) =>
    element(
      "article",
      { "data-role": role },
      tools && toolList(tools, pattern),
      element(
        "h3",
        {},
        role,
        turn && turnCount(episode) > 1 && ` · turn ${turn}`,
        turn === scoredTurn && " · ends the main conversation, and is scored",
      ),
      element("pre", {}, (pieces ?? [text]).flatMap((piece) => shown(piece, pattern))),
    );
  const scores = Object.entries(episode.scores).map(([name, score]) => [`${name} score`, formatted(score)]);
  const numbers = Object.entries(episode.metrics).map(([name, value]) => [name, formatted(value)]);
  const details = [...scores, ...numbers, ...Object.entries(episode.facts)].map(([label, text]) => [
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
    ...renderFrom(children.get(-1) ?? [], { children, last, block: (index) => block(episode.messages[index]) }),
  );
  pane.scrollTop = 0;
  // Only the pane scrolls. `scrollIntoView` would move the page too, and the search box off a phone's screen.
  const match = pane.querySelector("pre mark");
  const below = match ? match.getBoundingClientRect().bottom - pane.getBoundingClientRect().bottom : 0;
  if (below > 0) pane.scrollTop = below + pane.clientHeight / 2;
}
