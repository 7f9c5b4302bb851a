"use strict";
// A model's names reach the page as text nodes alone, never as markup.

const ROW_HEIGHT = 22, WIDEST_LANES = 260;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  for (const child of children.flat()) element.append(child);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function bytesText(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${" KMGT"[power]}iB` : `${bytes} B`;
}
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const KINDS = ["matmul", "conv", "attention", "reduce", "other"];
const kindOf = (work) => KINDS.find((kind) => work.split(" + ")[0].includes(kind)) ?? "other";

// The rows are the inputs, the groups and the outputs. Each buffer learns which rows write and read it.
function layOut(engine) {
  const buffers = engine.buffers.map((buffer) => ({ ...buffer, writers: [], readers: [] }));
  const ports = (kinds, side) => buffers.filter((buffer) => kinds.includes(buffer.kind)).map((buffer) =>
    ({ work: `${buffer.kind} ${buffer.name}`, kind: "other", modules: [], reads: [], writes: [], [side]: [buffer] }));
  const groups = engine.groups.map((group, step) => ({
    ...group, step, kind: kindOf(group.work),
    reads: group.reads.map((id) => buffers[id]), writes: group.writes.map((id) => buffers[id]),
  }));
  const rows = [...ports(["input", "state"], "writes"), ...groups, ...ports(["output"], "reads")];
  rows.forEach((row, index) => {
    row.index = index;
    for (const buffer of row.reads) buffer.readers.push(row);
    for (const buffer of row.writes) buffer.writers.push(row);
  });
  for (const buffer of buffers) buffer.users = [...buffer.writers, ...buffer.readers].sort((a, b) => a.index - b.index);
  return { rows, groups, buffers };
}

const flows = (buffer) => buffer.kind !== "weight" && buffer.kind !== "workspace";

// A value keeps one lane from its first row to its last, and a row stands in the lane of what it writes.
function assignLanes(rows) {
  const busyUntil = [];
  const free = (row, wanted) => {
    const lane = [...wanted, ...busyUntil.keys()].find((each) => busyUntil[each] <= row.index);
    return lane ?? busyUntil.push(row.index) - 1;
  };
  for (const row of rows) {
    const sources = row.reads.map((buffer) => buffer.lane).filter((lane) => lane !== undefined).sort((a, b) => a - b);
    for (const buffer of [...row.writes, ...row.reads].filter(flows)) {
      buffer.lane ??= free(row, sources);
      // A lane that is taken in this row is not free again in it, even where nothing reads the value.
      busyUntil[buffer.lane] = Math.max(busyUntil[buffer.lane], buffer.users.at(-1).index, buffer.users[0].index + 0.5);
      row.lane ??= buffer.lane;
    }
    row.lane ??= free(row, sources);
  }
  return busyUntil.length;
}

function drawGraph({ rows, buffers }) {
  const lanes = assignLanes(rows), gap = Math.min(16, WIDEST_LANES / lanes);
  const x = (owner) => 10 + owner.lane * gap, y = (row) => (row.index + 0.5) * ROW_HEIGHT;
  const edges = buffers.filter((buffer) => flows(buffer) && buffer.users.length > 1).map((buffer) => {
    // Each row joins the lane half a row away, so that no line seems to pass through a row that does not use it.
    const joint = (row) => y(row) + (row === buffer.users[0] ? 0.8 : -0.8) * ROW_HEIGHT * (row.lane !== buffer.lane);
    const branches = buffer.users.map((row) =>
      `M${x(buffer)} ${joint(row)}Q${x(buffer)} ${y(row)} ${x(row)} ${y(row)}`);
    const trunk = `M${x(buffer)} ${joint(buffer.users[0])}V${joint(buffer.users.at(-1))}`;
    return (buffer.edge = svg("path", { class: buffer.users[0].kind, d: trunk + branches.join("") }));
  });
  const nodes = rows.map((row) =>
    svg("circle", { class: row.step === undefined ? "port" : row.kind, cx: x(row), cy: y(row), r: 4.5 }));
  const width = Math.ceil(20 + lanes * gap);
  return svg("svg", { width, height: rows.length * ROW_HEIGHT, "aria-hidden": true }, edges, nodes);
}

// Steps run from left to right, and addresses in the arena from the bottom up.
function drawMemory({ groups, buffers }, arenaBytes, choose) {
  const height = 1000, scale = height / arenaBytes;
  const blocks = buffers.filter((buffer) => buffer.offset !== undefined).map((buffer) => {
    const first = buffer.users[0], last = buffer.users.at(-1);
    const text = `${bytesText(buffer.bytes)} at ${bytesText(buffer.offset)}, steps ${first.step} to ${last.step}`;
    return (buffer.block = svg("rect", {
      class: first.kind, x: first.step + 0.04, width: last.step - first.step + 0.92,
      y: height - (buffer.offset + buffer.bytes) * scale + 2, height: Math.max(buffer.bytes * scale - 4, 3),
      onclick: () => choose(first),
    }, svg("title", {}, [text, first.work, ...first.modules.slice(0, 1)].join("\n"))));
  });
  const cursor = svg("line", { x1: -1, x2: -1, y1: 0, y2: height });
  const box = { class: "memory", viewBox: `0 0 ${groups.length} ${height}`, preserveAspectRatio: "none" };
  const point = (step) => ["x1", "x2"].forEach((name) => cursor.setAttribute(name, (step ?? -2) + 0.5));
  return { chart: svg("svg", box, blocks, cursor), point };
}
