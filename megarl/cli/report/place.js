// Keeps the reader's place across a reload, and reloads a watched report when its runs have moved on.

const POLL_SECONDS = 2;
const QUIET_SECONDS = 3; // without input, before a reload

let earlier = history.state; // the place before this reload, until its episode has been shown

function savePlace() {
  const panes = [byId("episodes").parentElement, byId("transcript")];
  const place = {
    smoothing: byId("smoothing").value,
    seeds: byId("seeds").checked,
    others: byId("others").open,
    shown: runs.map((run) => run.shown),
    order: { column: listing.column, direction: listing.direction },
    episode: listing.selected && [listing.selected.step, listing.selected.id],
    group: byId("group").value,
    scrolled: [scrollY, ...panes.map((pane) => pane.scrollTop)],
  };
  history.replaceState(place, "");
}

function returnToPlace(show) {
  if (!earlier) return show();
  const { smoothing, seeds, others, shown, order, group, scrolled } = earlier;
  Object.assign(listing, order);
  byId("smoothing").value = smoothing;
  byId("seeds").checked = seeds;
  byId("others").open = others;
  byId("runs").querySelectorAll("input").forEach((box, i) => (box.checked = runs[i].shown = shown[i] ?? true));
  show();
  byId("group").append(...options([[group, group]]));
  byId("group").value = group;
  scrollTo(0, scrolled[0]);
}

function returnToEpisode() {
  const { episode, scrolled } = earlier ?? {};
  earlier = null;
  const found = episode && listing.episodes.find(({ step, id }) => step === episode[0] && id === episode[1]);
  if (!found) return;
  while (!rowOf.has(found)) addRows();
  selectEpisode(found);
  byId("episodes").parentElement.scrollTop = scrolled[1];
  byId("transcript").scrollTop = scrolled[2];
  scrollTo(0, scrolled[0]);
}

function followRun() {
  let lastInput = -Infinity;
  for (const kind of ["keydown", "pointerdown", "wheel", "touchmove"]) {
    addEventListener(kind, () => (lastInput = performance.now()), { passive: true });
  }
  const timer = setInterval(async () => {
    const latest = await fetch("version").then((reply) => reply.text(), () => null);
    const isBusy = performance.now() - lastInput < 1000 * QUIET_SECONDS || !getSelection().isCollapsed;
    byId("written").textContent = `Written ${written}, ${latest === null ? "no longer watched" : "watching"}`;
    if (latest === null || latest === version || isBusy || document.hidden) return;
    clearInterval(timer);
    savePlace();
    location.reload();
  }, 1000 * POLL_SECONDS);
}
