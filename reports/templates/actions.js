// What a reader can take away from a case: the command that reruns it, its script, and a link.

function actions(row, run) {
  const option = `--case=${row.id}`;
  const quoted = /^[\w@%+=:,./-]+$/.test(option) ? option : `'${option.replaceAll("'", `'"'"'`)}'`;
  const { repro, seed } = row.outcomes[run];
  const own = seed ? `--seed=${seed} ${quoted}` : quoted; // The last seed that is given counts.
  const command = runs[run].isAudit ? runs[run].rerun : `${runs[run].rerun} ${own}`;
  const words = command.split(/( )/).map((word) => (word === " " ? word : html("span", word)));
  // The buttons are drawn before the script is unpacked, so that nothing moves under a finger.
  const script = repro && hasScript(run, repro) && scriptOf(run, repro);
  const absent = "The repro script is not embedded. Look in the run's report folder for ";
  return html(
    "div.rerun",
    code(words),
    html(
      "p.actions",
      copyButton("Copy command", command),
      script && copyButton("Copy script", script),
      script && downloadButton("Download script", repro.split("/").at(-1), () => script),
      html("a", { href: linkTo({ view: "cases", run, case: row.id }) }, "Link to this case"),
    ),
    script && disclosure(`script ${repro}`, "script", "Repro script", () => scriptText(script)),
    repro && !script && html("p.quiet", absent, html("code", repro)),
  );
}

function scriptText(script) {
  const block = code("");
  script.then((text) => fill(block, text));
  return block;
}

/** `load` gives a promise of the file's text. */
function downloadButton(label, name, load) {
  const download = async () => {
    const href = URL.createObjectURL(new Blob([await load()]));
    html("a", { href, download: name }).click();
  };
  return html("button", { onclick: download }, label);
}

/** `text` may be a promise. */
function copyButton(label, text) {
  const button = html("button", { "aria-live": "polite" }, label);
  button.onclick = async () => {
    button.textContent = (await copy(await text)) ? "Copied" : "Cannot copy";
    button.focus();
    setTimeout(() => (button.textContent = label), 1500);
  };
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A CI server on plain http has no clipboard API.
    const field = Object.assign(html("textarea.offscreen"), { value: text });
    document.body.append(field);
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    return copied;
  }
}
