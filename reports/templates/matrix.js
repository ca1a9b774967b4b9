// The overview: suites, op by dtype, and source by target for casts.

const MATRIX_ROWS = 30;
const HEADINGS = new Map([["to", "to (cast)"], ["none", "no dtype"]]);
const heading = (name) => HEADINGS.get(name) ?? name;

function overview(selected, state) {
  const [suites, ops, casts] = [new Grid(), new Grid(), new Grid()];
  for (const { place, outcomes } of selected) {
    const outcome = outcomes[state.run];
    suites.add(place.suite, state.run, outcome);
    for (const dtype of place.dtypes) ops.add(place.op, dtype, outcome);
    if (place.source) casts.add(place.source, place.target, outcome);
  }
  const isLong = ops.rows.size > MATRIX_ROWS;
  const sources = inDtypeOrder(casts.rows);
  return [
    card(
      "Op by dtype",
      "A cell shows its worst status and how many cases have it. Open one to see its cases." +
        (isLong ? ` Of these ${number(ops.rows.size)} ops, those in trouble come first.` : ""),
      matrix(ops, isLong ? byTrouble(ops) : [...ops.rows.keys()].sort(), ["op", "dtype"], state),
      legend(ops),
    ),
    sources.length > 0 &&
      card(
        "Casts",
        "From the dtype of the row to that of the column.",
        matrix(casts, sources, ["source", "target"], state),
      ),
    card("Suites", "", barTable(suites, "suite", [state.run], { ...state, view: "cases" })),
  ];
}

/** Rows that fail the gate, then those with a known failure or a deviation, then the rest. */
function byTrouble(grid) {
  const tests = [
    (tally) => tally.failsGate,
    (tally) => FAILING.has(tally.worst),
    (tally) => tally.worst === "deviation",
    () => true,
  ];
  const rank = (name) => tests.findIndex((test) => [...grid.rows.get(name).values()].some(test));
  return ranked([...grid.rows.keys()].sort(), rank);
}

function matrix(grid, rowNames, [rowFilter, columnFilter], state) {
  const columns = inDtypeOrder(grid.columns);
  const cell = (row, column) => {
    const tally = grid.rows.get(row).get(column);
    if (!tally) return html("td");
    const label = `${row}, ${column}: ${tally}${tally.failsGate ? "; fails the gate" : ""}`;
    const href = linkTo({ ...state, view: "cases", [rowFilter]: row, [columnFilter]: column });
    const attributes = { href, title: label, "aria-label": label, tabindex: -1 };
    const classes = `cell.status.${tally.worst}.${tally.failsGate ? "blocking" : ""}`;
    return html("td", html(`a.${classes}`, attributes, number(tally.count(tally.worst))));
  };
  const line = (row) =>
    html("tr", rowHead(heading(row)), columns.map((column) => cell(row, column)));
  const body = html("tbody", { onkeydown: moveFocus });
  const more = pager(body, rowNames, line, MATRIX_ROWS);
  body.querySelector("a").tabIndex = 0;
  const titles = [rowFilter, ...columns].map((name) => html("span", heading(name)));
  return [html("div.scroll", html("table.matrix", heads(titles), body)), more];
}

/** A matrix is one tab stop, and the arrow keys move within it. */
function moveFocus(event) {
  const steps = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
  if (!(event.key in steps) || event.altKey || event.metaKey) return;
  event.preventDefault();
  const [down, across] = steps[event.key];
  let cell = event.target.parentElement;
  do {
    const row = event.currentTarget.rows[cell.parentElement.sectionRowIndex + down];
    cell = row?.cells[cell.cellIndex + across];
  } while (cell && !cell.querySelector("a"));
  if (!cell) return;
  event.target.tabIndex = -1;
  Object.assign(cell.firstChild, { tabIndex: 0 }).focus();
}

function legend(grid) {
  const tallies = [...grid.rows.values()].flatMap((cells) => [...cells.values()]);
  const shown = STATUS_ORDER.filter((status) => tallies.some((tally) => tally.worst === status));
  return html(
    "p.legend",
    shown.map((status) => statusLabel(status)),
    tallies.some((tally) => tally.failsGate) &&
      html("span.cell.blocking", "filled: fails the gate"),
  );
}

/** A line for each row of the grid, with a bar of statuses for each of these runs. */
function barTable(grid, filter, shownRuns, state) {
  const cell = (tally) =>
    tally ? html("td", bar(tally), html("div.tally", counts(tally))) : html("td.quiet", "not run");
  const line = (name) =>
    html(
      "tr",
      rowHead(html("a", { href: linkTo({ ...state, [filter]: name }) }, name)),
      shownRuns.map((run) => cell(grid.rows.get(name).get(run))),
    );
  const body = html("tbody");
  const more = pager(body, [...grid.rows.keys()].sort(), line, 30);
  const titles = [filter, ...shownRuns.map((run) => runTitle(runs[run]))];
  return [html("div.scroll", html("table.bars", heads(titles), body)), more];
}

const counts = (tally) =>
  tally.statuses.map((status) => statusLabel(status, `${number(tally.count(status))} ${status}`));

function bar(tally) {
  const part = (status) => html(`span.${status}`, { style: `flex-grow: ${tally.count(status)}` });
  return html("div.bar", tally.statuses.map(part));
}
