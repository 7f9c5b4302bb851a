
const report = JSON.parse(document.getElementById("report").textContent);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const tiles = (pairs) =>
  html("div", { class: "tiles" }, pairs.map(([value, label]) => html("div", {}, html("b", {}, value), label)));
const table = (heads, rows) => html("table", {},
  html("tr", {}, heads.map((head) => html("th", {}, head))),
  rows.map((row) => html("tr", {}, row.map((cell) => html("td", {}, cell)))));
const scrolling = (content) => html("div", { class: "scrolls" }, content);

function signatureOf(engine) {
  const tensors = [["input", engine.inputs], ["output", engine.outputs], ["state", engine.state]].flatMap(
    ([role, list]) => list.map(({ name, dtype, shape }) => [role, name, dtype, `[${shape.join(", ")}]`]));
  const sizes = engine.sizes.map(({ name, min, opt, max }) =>
    ["size", name, "", `${min} ${max === null ? "or more" : `to ${max}`}, drawn at ${opt}`]);
  return scrolling(table([], [...tensors, ...sizes]));
}

function detailsOf(row, choose) {
  const links = (rows) => rows.map((other) =>
    html("button", { onclick: () => choose(other) }, String(other.step ?? other.work)));
  const line = (verb, others) => (buffer) => [
    verb, `${buffer.kind} ${buffer.name ?? ""}`, buffer.dtype ?? "", bytesText(buffer.bytes),
    buffer.offset === undefined ? "" : bytesText(buffer.offset), links(buffer[others].filter((each) => each !== row)),
  ];
  return [
    html("button", { onclick: () => choose(null) }, "Close"),
    html("b", {}, row.step === undefined ? row.work : `Step ${row.step}: ${row.work}`),
    html("p", {}, row.modules.join(", ")),
    html("p", {}, row.tactic ?? ""),
    table(["", "Buffer", "Type", "Size", "In the arena at", "From or to"],
          [...row.reads.map(line("reads", "writers")), ...row.writes.map(line("writes", "readers"))]),
  ];
}

function rowOf(row, slowest, choose) {
  const written = row.writes.filter(flows).reduce((sum, buffer) => sum + buffer.bytes, 0);
  const cells = [String(row.step ?? ""), row.work, row.modules.join(", "), row.tactic ?? "",
                 written ? bytesText(written) : ""];
  const time = html("span", { class: "time" }, row.seconds ? `${(row.seconds * 1e6).toFixed(1)} \u00b5s` : "");
  time.style.setProperty("--share", `${row.seconds ? 100 * row.seconds / slowest : 0}%`);
  row.text = cells.slice(1, 4).join("\n").toLowerCase();
  return html("div", { class: "row", onclick: () => choose(row) },
              cells.map((cell) => html("span", { title: cell }, cell)), time);
}

function searchOf(rows, choose) {
  let matches = [], next = 0;
  const status = html("span", { role: "status" });
  const input = html("input", {
    type: "search", placeholder: "Find a module, work or tactic, then Enter", "aria-label": "Find",
    oninput: () => {
      const wanted = input.value.trim().toLowerCase();
      matches = rows.filter((row) => !row.element.classList.toggle("dimmed", !row.text.includes(wanted)));
      next = 0;
      status.textContent = wanted ? `${matches.length} of ${rows.length}` : "";
    },
    onkeydown: (event) => {
      if (event.key === "Enter" && matches.length) choose(matches[next++ % matches.length]);
    },
  });
  return [input, status];
}

function engineView(engine) {
  const plan = layOut(engine), { rows, groups } = plan, { memory } = engine;
  const details = html("div", { class: "details", hidden: "" });
  const arena = drawMemory(plan, memory.arena_bytes, choose);
  let chosen = null;

  function mark(row, on) {
    row.element.classList.toggle("chosen", on);
    for (const buffer of [...row.reads, ...row.writes].filter((each) => each.kind !== "weight")) {
      for (const shape of [buffer.edge, buffer.block]) shape?.classList.toggle("chosen", on);
      const neighbours = row.reads.includes(buffer) ? buffer.writers : buffer.readers;
      for (const other of neighbours) other.element.classList.toggle("near", on);
    }
  }
  function choose(row) {
    if (chosen) mark(chosen, false);
    chosen = row;
    details.hidden = !row;
    arena.point(row?.step);
    if (!row) return;
    mark(row, true);
    details.replaceChildren(...detailsOf(row, choose));
    const { top } = row.element.getBoundingClientRect();
    if (top < 70 || top > innerHeight * 0.6) scrollBy(0, top - innerHeight * 0.35);
  }
  document.onkeydown = (event) => {
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") choose(null);
    if (!move || !chosen) return;
    event.preventDefault();
    choose(rows[chosen.index + move] ?? chosen);
  };

  const slowest = largest(groups.map((group) => group.seconds ?? 0));
  for (const row of rows) row.element = rowOf(row, slowest, choose);
  const graph = drawGraph(plan);
  const heads = ["Step", "Work", "Modules", "Tactic", "Writes", slowest ? "Alone, when tuned" : ""];
  const legend = () => html("p", { class: "legend" }, KINDS.map((kind) => html("span", { class: kind }, kind)));
  const unshared = plan.buffers.reduce((sum, buffer) => sum + (buffer.offset === undefined ? 0 : buffer.bytes), 0);
  const view = html("div", {},
    tiles([[groups.length.toLocaleString("en"), "fused groups"], [bytesText(memory.weight_bytes), "weights"],
           [bytesText(memory.state_bytes), "state"], [bytesText(memory.arena_bytes), "arena for each call"]]),
    signatureOf(engine),
    html("h2", {}, "Memory plan"),
    ...(memory.arena_bytes ? [
      html("p", {}, `${bytesText(unshared)} of activations and workspaces share ${bytesText(memory.arena_bytes)}. ` +
        "Each block is one buffer, as wide as its life and as tall as its size. Click one to find its step."),
      arena.chart,
      html("div", { class: "axis" }, html("span", {}, "step 0"), legend(), html("span", {}, `step ${groups.length - 1}`)),
    ] : [html("p", {}, "No step needs memory beyond the inputs, the outputs and the weights.")]),
    html("h2", {}, "Fused graph"),
    html("p", {}, "Each row is one fused group, in the order of a call. Lines carry values down to the rows that read them."),
    html("div", { class: "tools" }, searchOf(rows, choose),
         html("div", { class: "row" }, heads.map((head) => html("span", {}, head)))),
    html("div", { class: "steps" }, rows.map((row) => row.element), graph),
    details);
  view.style.setProperty("--lanes", `${graph.getAttribute("width")}px`);
  return view;
}

function partitionView() {
  const left = new Map(report.left.map((node) => [node.node, node]));
  const shown = html("div", {}), buttons = [];
  const show = (number) => {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === number));
    shown.replaceChildren(html("h2", {}, `Engine ${number + 1}`), engineView(report.engines[number]));
  };
  const flow = report.steps.filter((step) => step.kind !== "check").map((step) => {
    if (step.kind === "pytorch") {
      const names = [...new Set(step.nodes.map((name) => left.get(name)?.op).filter(Boolean))];
      const text = names.length > 0 && names.length <= 2 ? names.join(", ") : counted(step.nodes.length, "operator");
      return html("span", { class: "pytorch", title: names.join("\n") }, `PyTorch: ${text}`);
    }
    const number = buttons.length, groups = counted(report.engines[number].groups.length, "group");
    buttons.push(html("button", { onclick: () => show(number) }, `Engine ${number + 1}: ${groups}`));
    return buttons[number];
  });
  if (buttons.length) show(0);
  return [
    html("h2", {}, `${counted(report.left.length, "operator")} left to PyTorch`),
    scrolling(html("div", { class: "flow" }, flow.flatMap((part, index) => (index ? ["\u2192", part] : [part])))),
    scrolling(table(["Operator", "Module", "Why"], report.left.map(({ op, module, reason }) => [op, module, reason]))),
    shown,
  ];
}

const isWhole = report.kind === "engine", home = isWhole ? report : report.engines[0];
document.title = report.title ?? "Cupola engine";
fill(document.body, {}, [
  html("h1", {}, document.title),
  html("p", {}, home ? `On ${home.device} (${home.fingerprint}). ` : "", isWhole ? "Nothing is left to PyTorch." : ""),
  isWhole ? engineView(report) : partitionView(),
]);
