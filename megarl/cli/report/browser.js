// The Trajectories tab: the controls that choose which episodes are listed.

const DECODE_BATCH = 16; // files decoded between checks for a newer request
const FILTERS = ["search", "number", "least", "most"]; // the controls whose values are in the URL

// `files` are the current split's. `asked` is the requested step and split, if the report lacks them.
const view = { run: null, files: [], position: 0, asked: null };
let latestRequest = 0;

const options = (pairs) => pairs.map(([value, text]) => element("option", { value }, text));

/** Shows the report's closest step to `step`, which defaults to the current step, or else the last. */
function goTo(number, split, step) {
  const run = runs[number] ?? view.run ?? runs.find((each) => each.files.length) ?? runs[0];
  const splits = [...new Set(run.files.map((file) => file.split))].sort((a, b) => (b === "train") - (a === "train"));
  const asked = { split, step };
  split = [split, byId("split").value, ...splits].find((name) => splits.includes(name));
  step ??= view.files[view.position]?.step ?? Number.MAX_SAFE_INTEGER;
  const files = run.files.filter((file) => file.split === split);
  const steps = files.map((file) => file.step);
  Object.assign(view, { run, files, position: nearest(steps, step) });
  const file = files[view.position];
  const isHere = asked.step === undefined || (file?.step === asked.step && (asked.split ?? split) === split);
  view.asked = isHere ? null : { split: asked.split ?? split, step: asked.step };

  byId("run").value = run.number;
  byId("split").replaceChildren(
    ...options(splits.map((name) => [name, splitName(name).replace(/^./, (first) => first.toUpperCase())])),
  );
  byId("split").value = split;
  byId("step").value = file?.step ?? "";
  byId("slider").max = Math.max(0, files.length - 1);
  byId("slider").value = view.position;
  byId("group").value = "";
  refresh();
}

/** Stores the step and the search in the URL, so that Back and a reload return to them. */
function updateAddress() {
  const file = view.files[view.position];
  const query = new URLSearchParams(FILTERS.map((id) => [id, byId(id).value]).filter(([, value]) => value));
  if (byId("everywhere").checked) query.set("everywhere", "1");
  const place = `#trajectories/${view.run.number}` + (file ? `/${file.split}/${file.step}` : "");
  const before = location.hash;
  clearTimeout(updateAddress.timer); // debounced, as browsers rate-limit URL changes
  updateAddress.timer = setTimeout(() => {
    const hasLeft = byId("trajectories-tab").hidden || location.hash !== before;
    if (!hasLeft) history.replaceState(null, "", place + (query.size ? `?${query}` : ""));
  }, 200);
}

function applyFilters(query) {
  const number = query.get("number") ?? "";
  byId("number").replaceChildren(...options([[number, number]]));
  for (const id of FILTERS) byId(id).value = query.get(id) ?? "";
  byId("everywhere").checked = query.has("everywhere");
}

/** Offers the episodes' scores and metrics, and returns the test for the chosen one's limits. */
function numberFilter(episodes) {
  const chosen = byId("number").value;
  const names = [...new Set([chosen, ...episodes.flatMap(({ numbers }) => [...numbers.keys()])])].filter(Boolean);
  byId("number").replaceChildren(...options([["", "Score or metric"], ...names.sort().map((name) => [name, name])]));
  byId("number").value = chosen;
  byId("numbers").hidden = !names.length;
  byId("least").hidden = byId("most").hidden = !chosen;
  const [least, most] = ["least", "most"].map((id) => byId(id).valueAsNumber); // NaN if empty
  if (!chosen || (Number.isNaN(least) && Number.isNaN(most))) return () => true;
  return (episode) => chosenNumber(episode) !== null && !(chosenNumber(episode) < least || chosenNumber(episode) > most);
}

function goToPosition(position) {
  const file = view.files[position];
  if (file) goTo(file.run, file.split, file.step);
}

const splitName = (split) => (split === "train" ? "training" : split.replace(/^eval-?/, "evaluation ").trim());

function showNotes(files) {
  const { run, asked } = view;
  const limit = Number(run.settings["log.max_trajectories"]);
  const shown = view.files[view.position];
  const partial = files.filter((file) => file.note);
  const notes = [
    asked &&
      shown &&
      `This report does not hold ${splitName(asked.split)} step ${asked.step}. ` +
        `This is the nearest: ${splitName(shown.split)} step ${shown.step}.`,
    files.some((file) => file.count >= limit) &&
      `Only a step's first ${counted(limit, "episode")} were logged (log.max_trajectories), ` +
        "so the mean here may differ from the curve's.",
    !run.filesFound &&
      "This run has no trajectory files. `log.trajectories` must include csv or jsonl to write them.",
    run.files.length < run.filesFound &&
      `To bound its size, this report holds ${formatted(run.files.length)} of this run's ` +
        `${counted(run.filesFound, "trajectory file")}, spread over the run. The rest are in its trajectories folder.`,
    partial.length > 1 ? `${counted(partial.length, "step")} are here only in part.` : partial[0]?.note,
  ];
  byId("notes").replaceChildren(
    ...notes.filter(Boolean).map((text) => element("p", { class: "note" }, text)),
  );
}

function enableControls(manySteps) {
  const none = !view.files.length;
  for (const id of ["split", "search", "everywhere"]) byId(id).disabled = none;
  for (const id of ["step", "slider", "group"]) byId(id).disabled = none || manySteps;
  byId("previous").disabled = none || manySteps || view.position === 0;
  byId("next").disabled = none || manySteps || view.position === view.files.length - 1;
}

const searchedFacts = ({ facts }) => Object.keys(facts).flatMap((label) => (/ tokens$/.test(label) ? [] : facts[label]));

const matches = (episode, pattern) =>
  [episode.response, episode.prompt, episode.source, episode.dropped, ...searchedFacts(episode)].some((text) =>
    pattern.test(text),
  );

/** A search covers one split, so this notes how many matches the other split has. */
async function noteOtherSplit(pattern, manySteps, request) {
  const here = view.files[view.position];
  const others = view.run.files.filter(
    (file) => file.split !== here.split && (manySteps || file.step === here.step),
  );
  let count = 0;
  for (const file of others) {
    count += (await episodesOf(file)).filter((episode) => matches(episode, pattern)).length;
    if (request !== latestRequest) return;
  }
  if (!count) return;
  const text = `The search also matches ${counted(count, `${splitName(others[0].split)} episode`)}, under Split.`;
  byId("notes").append(element("p", { class: "note" }, text));
}

async function refresh() {
  const request = ++latestRequest;
  const manySteps = byId("everywhere").checked;
  const files = manySteps ? view.files : view.files.slice(view.position, view.position + 1);
  enableControls(manySteps);
  showNotes(files);
  updateAddress();

  const loaded = [];
  for (let start = 0; start < files.length; start += DECODE_BATCH) {
    loaded.push(...(await Promise.all(files.slice(start, start + DECODE_BATCH).map(episodesOf))));
    if (request !== latestRequest) return;
    byId("count").textContent = `Reading step ${files[loaded.length - 1].step}…`;
  }
  const all = loaded.flat();

  const group = manySteps ? "" : byId("group").value;
  const groups = manySteps ? [] : [...new Set(all.map((episode) => episode.group))];
  byId("group").replaceChildren(...options([["", "All groups"], ...groups.map((id) => [id, `Group ${id}`])]));
  byId("group").value = group;

  const query = byId("search").value;
  const pattern = query ? new RegExp(`(${query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null;
  const isWithinLimits = numberFilter(all);
  const episodes = all.filter(
    (each) => isWithinLimits(each) && (!group || each.group === Number(group)) && (!pattern || matches(each, pattern)),
  );
  const rewards = present(episodes.map(({ reward }) => reward));
  byId("count").textContent =
    (episodes.length < all.length ? `${formatted(episodes.length)} of ` : "") +
    counted(all.length, "episode") +
    (manySteps ? ` in ${counted(files.length, "step")}` : "") +
    (rewards.length ? ` · mean reward ${formatted(sum(rewards) / rewards.length)}` : "") +
    (rewards.length < episodes.length ? ` · ${formatted(episodes.length - rewards.length)} not scored` : "");
  showListing({ episodes, pattern, manySteps });
  if (pattern && files.length) noteOtherSplit(pattern, manySteps, request);
}

function onKey(event) {
  const typing = event.target.matches("select, input:not([type=checkbox])");
  const hasModifier = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
  if (byId("trajectories-tab").hidden || typing || hasModifier) return;
  const action = {
    ArrowUp: () => moveSelection(-1),
    ArrowDown: () => moveSelection(1),
    ArrowLeft: () => byId("previous").click(),
    ArrowRight: () => byId("next").click(),
  }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
}

function setUpBrowser() {
  const on = (id, event, action) => byId(id).addEventListener(event, ({ target }) => action(target.value));
  byId("run").append(...options(runs.map((run) => [run.number, run.name])));
  on("run", "change", (number) => goTo(number));
  on("split", "change", (split) => goTo(view.run.number, split));
  on("step", "change", (text) => {
    // The input's arrows change the step by one, which must skip steps that the report lacks.
    const by = Number(text) - view.files[view.position].step;
    if (text && Math.abs(by) === 1 && view.files[view.position + by]) goToPosition(view.position + by);
    else goTo(view.run.number, undefined, text ? Number(text) : undefined);
  });
  on("slider", "input", (position) => goToPosition(Number(position)));
  on("previous", "click", () => goToPosition(view.position - 1));
  on("next", "click", () => goToPosition(view.position + 1));
  on("group", "change", refresh);
  on("number", "change", (name) => {
    Object.assign(listing, name ? { column: "Number", direction: -1 } : { column: "Episode", direction: 1 });
    refresh();
  });
  on("least", "input", refresh);
  on("most", "input", refresh);
  on("everywhere", "change", refresh);
  let timer;
  on("search", "input", () => {
    clearTimeout(timer);
    timer = setTimeout(refresh, 120);
  });
  addEventListener("keydown", onKey);
}
