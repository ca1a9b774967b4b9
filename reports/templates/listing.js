// Lists of cases: those of one run, and those of all runs side by side.

const PAGE_SIZE = 50;
const CHANGE_TONES = {
  regression: "fail",
  "failure in a new case": "fail",
  fix: "pass",
  other: "deviation",
};

/** Sorts by a small whole number, keeping the order of ids within each. */
function ranked(selected, rank) {
  const ranks = [];
  for (const row of selected) (ranks[rank(row)] ??= []).push(row);
  return [].concat(...ranks.filter(Boolean));
}

function cases(selected, { run }) {
  const urgency = ({ outcomes: { [run]: outcome } }) =>
    data.statuses.indexOf(outcome.status) + (outcome.findings ? 0 : data.statuses.length);
  const line = (row) => caseLine(row, run, selected.length === 1);
  return html("div.card.flush", paged(ranked(selected, urgency), line, PAGE_SIZE));
}

function compare(selected, state) {
  const suites = new Grid();
  for (const { place, outcomes } of selected) {
    outcomes.forEach((outcome, run) => outcome && suites.add(place.suite, run, outcome));
  }
  const directions = Object.keys(CHANGE_TONES);
  const differs = ROW_TESTS.differ();
  const fails = (row) => row.outcomes.some((outcome) => FAILING.has(outcome?.status));
  const interest = (row) =>
    row.change
      ? directions.indexOf(row.change.direction)
      : directions.length + (differs(row) ? 0 : 2) + (fails(row) ? 0 : 1);

  const body = html("tbody");
  const more = pager(body, ranked(selected, interest), comparedLine, PAGE_SIZE);
  const titles = ["case", ...runs.map(runTitle), ...(data.isHistory ? ["change"] : [])];
  return [
    card("Suites", "", barTable(suites, "suite", [...runs.keys()], state)),
    card(
      "Cases",
      "Those that differ come first. Open a status to see the case in that run.",
      html("div.scroll", html("table.compared", heads(titles), body)),
      more,
    ),
  ];
}

function comparedLine({ id, outcomes, change }) {
  const cell = (outcome, run) => {
    if (!outcome) return html("td.quiet", "not run");
    const href = linkTo({ view: "cases", run, case: id });
    const title = outcome.message ?? outcome.status;
    return html("td", html(`a.cell.status.${outcome.status}`, { href, title }, outcome.status));
  };
  const direction = change && statusLabel(CHANGE_TONES[change.direction], change.direction);
  return html(
    "tr",
    rowHead(caseName(id), change && html("small", change.step)),
    outcomes.map(cell),
    data.isHistory && html("td", direction),
  );
}
