// The sortable list of episodes.

const PAGE = 200; // rows rendered at a time; a search of all steps can find many thousands
const COLUMNS = {
  Episode: (episode) => episode.id,
  Reward: (episode) => episode.reward,
  Characters: (episode) => episode.response.length,
  Turns: turnCount,
  Response: (episode) => episode.response,
  Number: (episode) => chosenNumber(episode),
};

/** The episode's value of the score or metric that the toolbar has chosen. */
const chosenNumber = (episode) => episode.numbers.get(byId("number").value) ?? null;

const listing = {
  episodes: [],
  pattern: null,
  manySteps: false,
  column: "Episode",
  direction: 1,
  selected: null,
};
const rowOf = new Map();

const groupKey = (episode) => `${episode.step}/${episode.group}`;

function inOrder(a, b) {
  const [first, second] = [a, b].map(COLUMNS[listing.column]);
  const logged = a.step - b.step || a.group - b.group || a.id - b.id;
  if (listing.column === "Episode") return logged * listing.direction;
  if (first === second) return logged;
  if (first === null || second === null) return first === null ? 1 : -1; // unscored ones come last either way
  return (first < second ? -1 : 1) * listing.direction;
}

/** Returns a one-line excerpt, starting near the search match if there is one. */
function preview(text) {
  const start = Math.max(0, (listing.pattern ? text.search(listing.pattern) : 0) - 20);
  return highlighted((start ? "…" : "") + text.slice(start, start + 240), listing.pattern);
}

function groupRow(episode) {
  const place = listing.manySteps ? `Step ${episode.step} · group` : "Group";
  return element(
    "tr",
    { class: "group" },
    element(
      "td",
      { colspan: Object.keys(COLUMNS).length - (byId("number").value ? 0 : 1) },
      element("b", {}, `${place} ${episode.group}`),
      element("span", { class: "quiet" }, `mean ${formatted(episode.groupMean)}`),
      preview(episode.messages[episode.prompt_messages - 1]?.text ?? ""),
    ),
  );
}

function episodeRow(episode, low, high) {
  const reward = element("span", { class: "reward" }, formatted(episode.reward));
  if (episode.reward !== null && high > low) {
    reward.style.setProperty("--share", `${(100 * (episode.reward - low)) / (high - low)}%`);
  }
  const ungrouped = listing.manySteps && listing.column !== "Episode";
  const row = element(
    "tr",
    { class: "episode", click: () => readEpisode(episode) },
    element(
      "td",
      { class: "number" },
      ungrouped && element("span", { class: "quiet" }, `${episode.step}: `),
      episode.id,
    ),
    element("td", { class: "number" }, reward),
    element("td", { class: "number" }, formatted(episode.response.length)),
    element("td", { class: "number" }, turnCount(episode)),
    element("td", {}, dropTag(episode.dropped), preview(episode.response)),
    element("td", { class: "number", ...(byId("number").value ? {} : { hidden: "" }) }, formatted(chosenNumber(episode))),
  );
  rowOf.set(episode, row);
  return row;
}

function addRows() {
  const { episodes } = listing;
  const rewards = present(episodes.map(({ reward }) => reward));
  const [low, high] = [Math.min(0, smallest(rewards)), largest(rewards)];
  const start = rowOf.size;
  const rows = episodes.slice(start, start + PAGE).flatMap((episode, i) => {
    const before = episodes[start + i - 1];
    const opensGroup = listing.column === "Episode" && (!before || groupKey(before) !== groupKey(episode));
    return [...(opensGroup ? [groupRow(episode)] : []), episodeRow(episode, low, high)];
  });
  byId("episodes").tBodies[0].append(...rows);
  byId("more").hidden = rowOf.size === episodes.length;
}

function selectEpisode(episode) {
  rowOf.get(listing.selected)?.removeAttribute("aria-current");
  listing.selected = episode;
  rowOf.get(episode)?.setAttribute("aria-current", "true");
  showTranscript(episode, listing.pattern);
}

/** Selects an episode and scrolls to its transcript, which is below the list on a narrow screen. */
function readEpisode(episode) {
  selectEpisode(episode);
  byId("transcript").scrollIntoView({ block: "nearest" });
}

function moveSelection(by) {
  const episode = listing.episodes[listing.episodes.indexOf(listing.selected) + by];
  if (!episode) return;
  if (!rowOf.has(episode)) addRows();
  selectEpisode(episode);
  rowOf.get(episode).scrollIntoView({ block: "nearest" });
}

function sortBy(column) {
  const usual = column === "Episode" || column === "Response" ? 1 : -1;
  showListing({ column, direction: column === listing.column ? -listing.direction : usual });
}

function showListing(changes) {
  Object.assign(listing, changes);
  listing.episodes.sort(inOrder);
  const table = byId("episodes");
  const cells = [...table.tHead.rows[0].cells];
  cells.at(-1).hidden = !byId("number").value;
  cells.at(-1).firstChild.textContent = byId("number").value;
  for (const [place, cell] of cells.entries()) {
    const order = listing.direction > 0 ? "ascending" : "descending";
    cell.setAttribute("aria-sort", Object.keys(COLUMNS)[place] === listing.column ? order : "none");
  }
  table.classList.toggle("many-steps", listing.manySteps);
  table.tBodies[0].replaceChildren();
  table.parentElement.scrollTop = 0;
  rowOf.clear();
  addRows();
  selectEpisode(listing.episodes[0]);
  returnToEpisode();
}

function setUpTable() {
  const header = (name) =>
    element(
      "th",
      { class: name === "Response" ? "" : "number" },
      element("button", { click: () => sortBy(name) }, name),
    );
  byId("episodes").tHead.rows[0].append(...Object.keys(COLUMNS).map(header));
  byId("more").addEventListener("click", addRows);
}
