// Two small SVG charts. A charting library would be most of the file's weight, in a page that must travel whole.

const WIDTH = 560, HEIGHT = 240, LEFT = 56, RIGHT = 40, TOP = 18, BOTTOM = 36;
const STYLES = [["first", "●"], ["second", "■"], ["third", "▲"]];

/** The pointer and the arrow keys move a cursor over a grid, and `describe` says what is under it. */
function figure({ title, caption, drawing, columns, rows = 1, start = 0, describe, extra }) {
  const readout = html("output", { class: "readout", "aria-live": "polite" });
  const width = (WIDTH - LEFT - RIGHT) / columns, height = (HEIGHT - TOP - BOTTOM) / rows;
  const cursor = svg("rect", { class: "cursor", width, height, visibility: "hidden" });
  const picture = svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, tabindex: 0, role: "img", "aria-label": `${title}. Arrow keys read its values.` }, drawing, cursor);
  let column = start, row = 0;
  const move = (toColumn, toRow) => {
    column = Math.max(0, Math.min(columns - 1, toColumn));
    row = Math.max(0, Math.min(rows - 1, toRow));
    fill(cursor, { x: LEFT + column * width, y: TOP + row * height, visibility: "visible" }, []);
    readout.textContent = printable(describe(column, row));
  };
  const follow = (event) => {
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(picture.getScreenCTM().inverse());
    move(Math.floor((point.x - LEFT) / width), Math.floor((point.y - TOP) / height));
  };
  for (const kind of ["pointermove", "pointerdown"]) picture.addEventListener(kind, follow);
  picture.addEventListener("focus", () => move(column, row));
  picture.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (step) {
      event.preventDefault();
      move(column + step[0], row + step[1]);
    }
  });
  return html("figure", {}, html("h3", {}, title), caption, picture, readout, extra);
}

function xAxis(labels, name) {
  const every = Math.ceil(labels.length / (labels.some((label) => String(label).length > 4) ? 6 : 9));
  const x = (at) => LEFT + ((at + 0.5) * (WIDTH - LEFT - RIGHT)) / labels.length;
  const ticks = labels.map((label, at) => at % every === 0 && svg("text", { x: x(at), y: HEIGHT - BOTTOM + 15, "text-anchor": "middle" }, label));
  return [x, [ticks, svg("text", { x: (WIDTH + LEFT) / 2, y: HEIGHT - 3, "text-anchor": "middle" }, name)]];
}

/** On a logarithmic scale. `rules` are named heights, and `marks` are named columns. */
function lineChart({ title, note, xName, labels, series, rules = [], marks = [], least = 0, notes = [] }) {
  const values = [...series.flatMap((one) => one.values), ...rules.map((rule) => rule.at)].filter((value) => value > 0);
  const high = Math.ceil(Math.log10(values.length ? Math.max(...values) : 1) + 0.01);
  const low = Math.min(high - 1, Math.floor(Math.log10(Math.max(least, Math.min(...values)))));
  const y = (value) => TOP + ((high - Math.max(low, Math.log10(value))) / (high - low)) * (HEIGHT - TOP - BOTTOM);
  const [x, drawing] = xAxis(labels, xName);
  for (let power = low; power <= high; power += Math.ceil((high - low) / 5)) {
    drawing.push(svg("line", { class: "grid", x1: LEFT, x2: WIDTH - RIGHT, y1: y(10 ** power), y2: y(10 ** power) }));
    drawing.push(svg("text", { x: LEFT - 6, y: y(10 ** power) + 4, "text-anchor": "end" }, Math.abs(power) > 3 ? `1e${power}` : number(10 ** power)));
  }
  for (const rule of rules) {
    drawing.push(svg("line", { class: "rule", x1: LEFT, x2: WIDTH - RIGHT, y1: y(rule.at), y2: y(rule.at) }));
    drawing.push(svg("text", { x: WIDTH - RIGHT + 4, y: y(rule.at) + 4 }, rule.name));
  }
  series.forEach((one, index) => {
    const [style, sign] = STYLES[index];
    const points = one.values.map((value, at) => value != null && [x(at), y(value)]).filter(Boolean);
    const signs = points.map(([px, py]) => svg("text", { class: "sign", x: px, y: py + 3, "text-anchor": "middle" }, sign));
    drawing.push(svg("g", { class: style }, svg("polyline", { class: "series", points: points.join(" ") }), signs));
  });
  for (const mark of marks) {
    drawing.push(svg("line", { class: "fault", x1: x(mark.at), x2: x(mark.at), y1: TOP - 4, y2: HEIGHT - BOTTOM, "stroke-dasharray": "2 3" }));
    const anchor = mark.at < 2 ? "start" : mark.at > labels.length - 3 ? "end" : "middle";
    drawing.push(svg("text", { class: "fault", x: x(mark.at), y: TOP - 6, "text-anchor": anchor }, mark.name));
  }
  const legend = html("p", { class: "legend quiet" }, series.map((one, index) => html("span", { class: STYLES[index][0] }, `${STYLES[index][1]} ${one.name}`)));
  const cells = (at) => series.map((one) => number(one.values[at]));
  return figure({
    title, drawing, columns: labels.length, start: marks[0]?.at ?? 0,
    caption: [html("p", { class: "quiet" }, note), legend],
    describe: (at) => `${xName} ${labels[at]}: ${[...series.map((one, index) => `${one.name} ${cells(at)[index]}`), notes[at]].filter(Boolean).join(", ")}`,
    extra: folded("Values", table([xName, ...series.map((one) => one.name), ""], labels.map((label, at) => [label, ...cells(at), notes[at]]))),
  });
}

function errorMap({ columns, scores }, limit) {
  const width = (WIDTH - LEFT - RIGHT) / columns.length, height = (HEIGHT - TOP - BOTTOM) / scores.length;
  const [, drawing] = xAxis(columns.map((label) => label.split("–")[0]), "token position");
  scores.forEach((row, layer) => {
    const y = TOP + layer * height;
    if (layer % Math.ceil(scores.length / 8) === 0) drawing.push(svg("text", { x: LEFT - 6, y: y + height / 2 + 4, "text-anchor": "end" }, layer));
    row.forEach((score, at) => {
      const x = LEFT + at * width, over = score > limit;
      const opacity = Math.min(1, 0.06 + (0.6 * Math.log(Math.max(1, score))) / Math.log(limit));
      drawing.push(svg("rect", { x, y, width, height, fill: over ? "var(--fail)" : "var(--first)", opacity }));
      if (over) drawing.push(svg("path", { d: `M${x} ${y}l${width} ${height}m0 ${-height}l${-width} ${height}`, stroke: "var(--page)" }));
    });
  });
  drawing.push(svg("text", { transform: `translate(14 ${HEIGHT / 2}) rotate(-90)`, "text-anchor": "middle" }, "layer"));
  return figure({
    title: "Layer by token position", drawing, columns: columns.length, rows: scores.length,
    caption: html("p", { class: "quiet" }, `The worst row's error ÷ floor. Stronger is worse, and a cross is over the limit for one row (${limit}).`),
    describe: (at, layer) => `layer ${layer}, position ${columns[at]}: ${number(scores[layer][at])} times the floor`,
  });
}
