// The Curves tab: the table of runs, and the choice of charts.

const SECTIONS = {
  Learning: {
    "reward/mean": "Reward",
    "eval/mean": "Evaluation",
    "eval/scored": "Evaluation episodes scored",
    "reward/zero_variance": "Groups without variance",
    "rollout/response_tokens": "Response length",
    "actor/entropy": "Entropy",
    "actor/kl": "KL in the loss",
    "reward/kl": "KL in the reward",
    "rollout/logprob_gap": "Logprob gap",
    "actor/grad_norm": "Gradient norm",
    "actor/clip_fraction": "Clipped tokens",
    "rollout/truncated": "Truncated episodes",
  },
  Critic: {
    "critic/loss": "Value loss",
    "critic/explained_variance": "Explained variance",
    "critic/value": "Mean value",
  },
  Time: { "time/step": "Seconds a step" },
};
const PHASES = ["rollout", "train", "sync"];
const DROPPED = "rollout/dropped/";

const shownRuns = () => runs.filter((run) => run.shown);
const metricKeys = (among) => [...new Set(among.flatMap((run) => [...run.curves.keys()]))].sort();
const smoothingRadius = () => byId("smoothing").valueAsNumber;

const percentDown = (share) => `${Math.floor(100 * share + 1e-9)}%`;

/** Returns a warning if the mean leaves out unscored episodes at any step, else null. */
function partlyScored(among, key) {
  const scored = key.replace(/mean$/, "scored");
  const least = smallest(among.flatMap((run) => present(run.curves.get(scored)?.values ?? [])));
  return least < 1 ? `over scored episodes only, which were as few as ${percentDown(least)}` : null;
}

/** The names of the evaluation suites of all runs. */
const suites = () => metricKeys(runs).flatMap((key) => key.match(/^eval\/([\w-]+)\/scored$/)?.[1] ?? []);

function splitOf(key) {
  const suite = suites().find((name) => key.startsWith(`eval/${name}/`));
  return suite ? `eval-${suite}` : /^eval\/|^time\/eval$/.test(key) ? "eval" : "train";
}

/** Groups the runs that differ only in their seed. */
function seedGroups(among, isWanted = byId("seeds").checked) {
  const groups = new Map();
  for (const run of among) {
    const { "run.seed": seed, "run.dir": _, ...others } = run.settings;
    const key = isWanted && seed !== undefined ? JSON.stringify([others, run.variant]) : run;
    const isRepeat = groups.get(key)?.some((other) => other.settings["run.seed"] === seed);
    if (isRepeat) groups.set(run, [run]);
    else groups.set(key, [...(groups.get(key) ?? []), run]);
  }
  return [...groups.values()];
}

/** One run's curve, or the mean of several with their range as a `band`, over those that have reached a step. */
function meanSeries(group, key) {
  const [{ name, colour, curves }] = group;
  if (group.length === 1) return { label: name, colour, runs: group, ...curves.get(key) };
  const steps = [...new Set(group.flatMap((run) => run.curves.get(key).steps))].sort((a, b) => a - b);
  const byRun = group.map((run) => valuesAt(run, key, steps, null));
  const over = (reduce) =>
    steps.map((_, i) => present(byRun.map((values) => values[i]))).map((at) => (at.length ? reduce(at) : null));
  const values = over((at) => sum(at) / at.length);
  const label = `${name} and ${counted(group.length - 1, "other seed")}`;
  return { label, colour, runs: group, steps, values, band: [over(smallest), over(largest)] };
}

function overlaid(key, title) {
  const having = shownRuns().filter((run) => run.curves.has(key));
  const series = seedGroups(having).map((group) => meanSeries(group, key));
  const split = splitOf(key);
  // Evaluations are few and far apart, so they are not smoothed.
  const radius = split !== "train" ? 0 : smoothingRadius();
  const legend = runs.length > 1 ? series : null;
  const partly = split !== "train" && key.endsWith("/mean") ? partlyScored(having, key) : null;
  return { title: title ?? key, caption: title && key, series, legend, partly, radius, split, key, runs: having };
}

/** A metric at each of `steps`, with `missing` where it was not logged. */
function valuesAt(run, key, steps, missing = 0) {
  const curve = run.curves.get(key);
  const byStep = new Map(curve?.steps.map((step, i) => [step, curve.values[i]]));
  return steps.map((step) => byStep.get(step) ?? missing);
}

function timeLayers(run) {
  const steps = run.curves.get("time/step")?.steps;
  if (!steps) return [];
  const series = PHASES.map((label, n) => ({
    label,
    colour: colour(n + 5),
    steps,
    values: valuesAt(run, `time/${label}`, steps),
  }));
  const rest = valuesAt(run, "time/step", steps).map((all, i) =>
    Math.max(0, all - sum(series.map((s) => s.values[i]))),
  );
  return [...series, { label: "other", colour: "var(--faint)", steps, values: rest }];
}

function dropLayers(run) {
  // Collected over all runs, so that a reason has one colour everywhere.
  const reasons = metricKeys(runs).filter(
    (key) => key.startsWith(DROPPED) && runs.some((each) => each.curves.get(key)?.values.some(Boolean)),
  );
  const steps = [...new Set(reasons.flatMap((key) => run.curves.get(key)?.steps ?? []))].sort(
    (a, b) => a - b,
  );
  return reasons
    .map((key, n) => ({
      label: key.slice(DROPPED.length),
      colour: colour(n + 5),
      steps,
      values: valuesAt(run, key, steps),
    }))
    .filter(({ values }) => values.some(Boolean));
}

/** Stacked charts cannot be overlaid, so each run gets its own, on a shared scale. */
function stacks(title, layersOf, total, empty) {
  const radius = smoothingRadius();
  const charts = shownRuns().map((run) => {
    const series = layersOf(run);
    const all = sum(series.flatMap(({ values }) => values));
    const legend = series.map((each) => ({ ...each, total: total(sum(each.values), all) }));
    const caption = run.name;
    return { title, caption, series, legend, empty, stacked: true, radius, split: "train", runs: [run] };
  });
  const ceiling = largest(charts.flatMap(({ series }) => stackedEdges(series, radius).at(-1) ?? []));
  return charts.map((chart) => ({ ...chart, ceiling }));
}

function mainSections() {
  const named = (name) => Object.entries(SECTIONS[name]).map(([key, title]) => overlaid(key, title));
  const percent = (part, all) => `${Math.round((100 * part) / (all || 1))}%`;
  const counting = (run) => [...run.curves.keys()].some((key) => key.startsWith(DROPPED));
  const sections = {
    Learning: named("Learning"),
    Benchmarks: suites().map((name) => overlaid(`eval/${name}/mean`, name)),
    Critic: named("Critic"),
    Drops: stacks("Drop reasons", dropLayers, formatted, "Nothing was dropped.").filter((c) =>
      counting(c.runs[0]),
    ),
    Time: [...named("Time"), ...stacks("Time by phase", timeLayers, percent)],
  };
  return Object.entries(sections)
    .map(([name, charts]) => [name, charts.filter((chart) => chart.series.length || chart.empty)])
    .filter(([, charts]) => charts.length);
}

function otherCharts() {
  const placed = [...Object.values(SECTIONS).flatMap(Object.keys), ...PHASES.map((phase) => `time/${phase}`)];
  return metricKeys(shownRuns())
    .filter((key) => !placed.includes(key) && !key.startsWith(DROPPED))
    .map((key) => overlaid(key));
}

function chartCard({ title, caption, series, legend, partly, empty }) {
  const gaps = series.some(({ values }) => values.includes(null));
  const keys = [
    ...(legend ?? []).map((each) =>
      element("span", {}, swatch(each.colour), `${each.label} `, element("b", {}, each.total)),
    ),
    ...(partly ? [element("span", {}, swatch("var(--warn)"), partly)] : []),
    ...(gaps ? [element("span", {}, swatch("var(--bad)"), "steps without a finite value")] : []),
  ];
  return element(
    "figure",
    { class: "card", "aria-label": title },
    element(
      "figcaption",
      {},
      element("b", {}, title),
      caption && element("span", { class: "quiet" }, caption),
    ),
    element("div", { class: series.length ? "plot" : "empty" }, !series.length && empty),
    keys.length > 0 && element("div", { class: "legend" }, keys),
  );
}

function drawCharts() {
  const cards = new Map();
  const cardsOf = (charts) => charts.map((chart) => cards.set(chart, chartCard(chart)).get(chart));
  const sections = mainSections().flatMap(([name, charts]) => [
    element("h2", {}, name),
    element("div", { class: "grid" }, cardsOf(charts)),
  ]);
  const nothing = shownRuns().length ? "No metrics to chart yet." : "Tick a run to chart it.";
  const others = otherCharts();
  const scrolled = scrollY;
  byId("charts").replaceChildren(
    ...(sections.length ? sections : [element("p", { class: "empty" }, nothing)]),
  );
  byId("others").hidden = !others.length;
  byId("others").lastChild.replaceChildren(...cardsOf(byId("others").open ? others : []));

  const firstSteps = shownRuns().flatMap((run) => [...run.curves.values()].map(({ steps }) => steps[0]));
  const range = [smallest(firstSteps), largest(shownRuns().map((run) => run.step))];
  const drawn = [...cards].filter(([chart]) => chart.series.length);
  const holders = drawn.map(([, card]) => card.querySelector(".plot"));
  const widths = holders.map((holder) => holder.clientWidth); // read together, so the browser lays out once
  const onHover = (step) => plots.forEach(({ mark }) => mark(step));
  const plots = drawn.map(([chart], i) =>
    plot(chart, { width: widths[i], range, onHover, onPick: (...at) => openStep(chart, ...at) }),
  );
  plots.forEach(({ svg }, i) => holders[i].append(svg));
  scrollTo(0, scrolled);
  const span = 2 * smoothingRadius() + 1;
  byId("smoothing-text").value = span > 1 ? `over ${span} steps` : "off";
}

/** Opens a step's episodes. In a dip of a mean reward, the worst run and the worst episode come first. */
function openStep(chart, step, series) {
  const { runs: among = chart.runs, steps, values } = chart.series[series];
  const valueOf = (run) => valuesAt(run, chart.key, [step], Infinity)[0];
  const run = among.reduce((a, b) => (valueOf(b) < valueOf(a) ? b : a));
  const i = steps.indexOf(step);
  const neighbours = present([values[i - 1] ?? null, values[i + 1] ?? null]);
  const isDip = /^(reward|eval).*\/mean$/.test(chart.key) && i > 0 && neighbours.every((value) => value > values[i]);
  Object.assign(listing, { column: isDip ? "Reward" : "Episode", direction: 1 });
  location.hash = `trajectories/${run.number}/${chart.split}/${step}`;
}

/** `position` indexes the run's evaluations, from the end if it is negative. */
function evaluationCell(run, position) {
  const step = (run.curves.get("eval/scored") ?? run.curves.get("eval/mean"))?.steps.at(position);
  const at = (key) => run.curves.get(key)?.values[run.curves.get(key).steps.indexOf(step)];
  const error = at("eval/stderr") === undefined ? "" : ` ± ${formatted(at("eval/stderr"))}`;
  const scored = at("eval/scored") === undefined ? "" : `, ${percentDown(at("eval/scored"))} scored`;
  return element("td", { class: "number" }, formatted(at("eval/mean")), element("span", { class: "quiet" }, error + scored));
}

function runRow(run) {
  const differs = (key) =>
    key !== "run.dir" &&
    runs.some((other) => Object.keys(other.settings).length && other.settings[key] !== run.settings[key]);
  const settings = Object.keys(run.settings)
    .filter((key) => differs(key) || key === "model.path" || key === "algorithm.estimator")
    .map((key) =>
      element(
        "span",
        { class: "setting" },
        element("span", { class: "quiet" }, `${key}=`),
        run.settings[key],
      ),
    );
  const hidden = run.hidden.map((key) =>
    element("span", { class: "setting quiet" }, `${key} differs, and is hidden`),
  );
  const box = element("input", {
    type: "checkbox",
    checked: "",
    change() {
      run.shown = box.checked;
      drawCharts();
    },
  });
  box.style.accentColor = run.colour;
  const latest = (key) => element("td", { class: "number" }, formatted(run.curves.get(key)?.values.at(-1)));
  const planned = run.settings["train.steps"];
  const row = element(
    "tr",
    {},
    element("td", {}, element("label", {}, box, element("b", {}, run.name))),
    element("td", {}, element("span", { class: "tag", "data-status": run.status }, run.status)),
    element(
      "td",
      { class: "number" },
      run.step,
      planned && element("span", { class: "quiet" }, ` / ${planned}`),
    ),
    latest("reward/mean"),
    evaluationCell(run, 0),
    evaluationCell(run, -1),
    element("td", {}, settings, hidden),
  );
  // On a narrow screen the cells wrap, and each number shows its column's name.
  [...row.cells].forEach((cell, i) => (cell.dataset.label = byId("runs").tHead.rows[0].cells[i].textContent));
  return row;
}

function setUpCurves() {
  byId("runs").tBodies[0].append(...runs.map(runRow));
  const steps = largest(runs.map((run) => run.step));
  byId("smoothing").max = Math.max(5, Math.min(100, Math.round(steps / 10)));
  byId("smoothing").value = Math.min(25, Math.round(steps / 100));
  byId("seeds-choice").hidden = seedGroups(runs, true).length === runs.length;
  byId("seeds").addEventListener("change", drawCharts);
  byId("smoothing").addEventListener("input", drawCharts);
  byId("others").addEventListener("toggle", drawCharts);
  byId("click-hint").hidden = !files.length;
  addEventListener("resize", () => byId("curves-tab").hidden || drawCharts());
}
