// Routing. The URL's hash selects the view: #curves, or #trajectories/RUN/SPLIT/STEP?FILTERS.

function route() {
  const [path, query] = location.hash.slice(1).split("?");
  const [name, run, split, step] = path.split("/");
  const tab = name === "trajectories" ? name : "curves";
  for (const each of ["curves", "trajectories"]) {
    byId(`${each}-tab`).hidden = each !== tab;
    byId(`to-${each}`).setAttribute("aria-current", each === tab ? "page" : "false");
  }
  byId("tooltip").hidden = true;
  if (tab === "curves") return drawCharts();
  if (step) applyFilters(new URLSearchParams(query));
  goTo(parseInt(run), split, /^\d+$/.test(step) ? Number(step) : undefined);
}

byId("written").textContent = `Written ${written}`;
setUpCurves();
setUpTable();
setUpBrowser();
addEventListener("hashchange", route);
returnToPlace(route);
if (version) followRun();
