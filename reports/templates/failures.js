// Failures by likely cause. `causes.py` groups and orders them.

function failures(selected, { run }) {
  const groups = runs[run].causes.map((cause) => ({ ...cause, rows: [] }));
  for (const row of selected) groups[row.outcomes[run].cause - 1]?.rows.push(row);
  const found = groups.filter((group) => group.rows.length);
  if (!found.length) return empty(groups.length ? "No failure matches." : "No case failed.");

  const section = (title, members) => {
    const cases = members.reduce((sum, group) => sum + group.rows.length, 0);
    const size = `${counted(cases, "case")}, ${counted(members.length, "likely cause")}`;
    const render = (group) => causeCard(group, run, found.length === 1);
    const heading = html("h2", title, " ", html("small", size));
    return cases > 0 && html("section.causes", heading, paged(members, render, 40));
  };
  return [
    section("New failures", found.filter((group) => group.isNew)),
    section("Known failures", found.filter((group) => !group.isNew)),
  ];
}

function causeCard({ title, rows, isNew }, run, isOpen) {
  const { status, known } = rows[0].outcomes[run];
  const ops = [...new Set(rows.map((row) => row.place.op))].sort();
  const summary = [
    statusLabel(status),
    html(
      "span.name",
      html("b", withCode(title)),
      ops.length > 3 && html("small", some(ops, 24)), // The title names three.
      html("small", reach(rows)),
      known && html("small", `Baseline: ${known.reason || "no reason given"}`),
    ),
    html(isNew ? "span.tag.new" : "span.tag", counted(rows.length, "case")),
  ];
  const body = () => paged(rows, (row, at) => caseLine(row, run, at === 0), 10);
  return disclosure("cause.card", summary, body, isOpen);
}

/** The dtypes that a group touches, which often point to the kernel at fault. */
function reach(rows) {
  const places = rows.map((row) => row.place);
  const dtypes = (pick) => some(inDtypeOrder(new Set(places.flatMap(pick))), 10);
  if (places.every((place) => place.source)) {
    return `${dtypes((place) => place.source)} → ${dtypes((place) => place.target)}`;
  }
  return dtypes((place) => place.dtypes.filter((dtype) => dtype !== "none"));
}
