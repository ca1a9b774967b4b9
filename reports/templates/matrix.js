// The overview: op by dtype, source by target for casts, the device suite, and a line a suite.

const MATRIX_ROWS = 30;
const DEVICE_SUITE_ROWS = 10;
// Its cases test the device and not their ops, so they have a matrix of their own.
const DEVICE_SUITE = "device";
const HEADINGS = new Map([["to", "to (cast)"], ["none", "no dtype"]]);
const heading = (name) => HEADINGS.get(name) ?? name;

function overview(selected, state) {
  const [suites, ops, casts, semantics] = [new Grid(), new Grid(), new Grid(), new Grid()];
  for (const row of selected) {
    const outcome = row.outcomes[state.run];
    const grid = row.suite === DEVICE_SUITE ? semantics : ops;
    suites.add(row.suite, state.run, outcome);
    for (const dtype of dtypesOf(row, state.run)) grid.add(row.op, dtype, outcome);
    if (row.source) casts.add(row.source, row.target, outcome);
  }
  const matrices = [
    {
      title: "Op by dtype",
      note: "A cell shows its worst status and how many of its cases have it. It opens them all.",
      corner: "op",
      grid: ops,
      names: byTrouble(ops),
      filtersOf: (op, dtype) => ({ op, dtype, without: semantics.rows.has(op) ? DEVICE_SUITE : "" }),
    },
    {
      title: "Casts",
      note: "From the dtype of the row to that of the column.",
      corner: "source",
      grid: casts,
      names: inDtypeOrder(casts.rows),
      filtersOf: (source, target) => ({ source, target }),
    },
    {
      title: "Device semantics",
      note: "The device suite: copies, views, streams, random numbers and the like.",
      corner: "op",
      grid: semantics,
      names: byTrouble(semantics),
      pageSize: DEVICE_SUITE_ROWS,
      filtersOf: (op, dtype) => ({ suite: DEVICE_SUITE, op, dtype }),
    },
  ];
  return [
    matrices.map((each) => each.names.length > 0 && matrixCard(each, state)),
    card("Suites", "", barTable(suites, "suite", [state.run], { ...state, view: "cases" })),
  ];
}

/** Rows that fail the gate come first, and then rows by their worst mark, down to a fallback. */
function byTrouble(grid) {
  const rankOf = (tally) => (tally.failsGate ? 0 : 1 + Math.min(RANKS[tally.worst], RANKS.pass));
  const rank = (name) => Math.min(...[...grid.rows.get(name).values()].map(rankOf));
  return ranked([...grid.rows.keys()].sort(), rank);
}

function matrixCard({ title, note, corner, grid, names, filtersOf, pageSize }, state) {
  const columns = inDtypeOrder(grid.columns);
  // Each of a thousand links copies this, so it holds only what is set.
  const inUse = Object.fromEntries(Object.entries(state).filter(([, value]) => value !== ""));
  const cell = (row, column) => {
    const tally = grid.rows.get(row).get(column);
    if (!tally) return html("td");
    const { worst } = tally;
    const label = `${row}, ${column}: ${tally}${tally.failsGate ? "; fails the gate" : ""}`;
    const href = linkTo({ ...inUse, view: "cases", ...filtersOf(row, column) });
    const attributes = { href, title: label, "aria-label": label, tabindex: -1 };
    const classes = `cell.status.${worst}.${tally.failsGate ? "blocking" : ""}`;
    const [count, { total }] = [tally.count(worst), tally];
    const share = count < total ? `${number(count)}/${number(total)}` : number(count);
    const link = html(`a.${classes}`, attributes, share);
    return html("td", { "data-column": heading(column) }, link);
  };
  const line = (row) =>
    html("tr", rowHead(html("span", heading(row))), columns.map((column) => cell(row, column)));
  const body = html("tbody", { onkeydown: moveFocus });
  body.addEventListener("focusin", moveTabStop);
  const more = pager(title, body, names, line, pageSize ?? MATRIX_ROWS);
  body.querySelector("a").tabIndex = 0;
  const titles = [corner, ...columns].map((name) => html("span", heading(name)));
  return card(title, note, html("table.matrix", heads(titles), body), more, legend(grid));
}

/** A matrix is one tab stop: the cell that last had the focus. */
function moveTabStop({ currentTarget: body, target }) {
  body.querySelector("[tabindex='0']").tabIndex = -1;
  target.tabIndex = 0;
}

/** Left and right go through every cell in reading order, so gaps cut none of them off. */
function moveFocus(event) {
  if (event.altKey || event.metaKey) return;
  const link = event.target;
  const links = [...event.currentTarget.querySelectorAll("a")];
  const row = link.closest("tr");
  const columnOf = (each) => each.parentElement.cellIndex;
  const distance = (other) => Math.abs(columnOf(other) - columnOf(link));
  const linksOf = (line) => [...(line?.querySelectorAll("a") ?? [])];
  const nearestIn = (line) => linksOf(line).sort((a, b) => distance(a) - distance(b))[0];
  const targets = {
    ArrowLeft: links[links.indexOf(link) - 1],
    ArrowRight: links[links.indexOf(link) + 1],
    ArrowUp: nearestIn(row.previousElementSibling),
    ArrowDown: nearestIn(row.nextElementSibling),
    Home: linksOf(row)[0],
    End: linksOf(row).at(-1),
  };
  if (!Object.hasOwn(targets, event.key)) return;
  event.preventDefault();
  targets[event.key]?.focus();
}

function legend(grid) {
  const tallies = [...grid.rows.values()].flatMap((cells) => [...cells.values()]);
  const shown = new Set(tallies.map((tally) => tally.worst));
  return html(
    "p.legend",
    MARKS_IN_A_BAR.filter((mark) => shown.has(mark)).map((mark) => statusLabel(mark)),
    tallies.some((tally) => tally.failsGate) &&
      html("span.cell.blocking", "filled: fails the gate"),
  );
}

/** A line for each row of the grid, with a bar of marks for each of these runs. */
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
  const more = pager("bars", body, [...grid.rows.keys()].sort(), line, MATRIX_ROWS);
  const titles = [filter, ...shownRuns.map((run) => runTitle(runs[run]))];
  return [html("table.bars", heads(titles), body), more];
}

const counts = (tally) => tally.marks.map((mark) => statusLabel(mark, tally.describe(mark)));

function bar(tally) {
  const part = (mark) => html(`span.${mark}`, { style: `flex-grow: ${tally.count(mark)}` });
  return html("div.bar", tally.marks.map(part));
}
