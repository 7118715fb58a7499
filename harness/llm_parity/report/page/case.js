// The inside of one case.

const STATES = { passed: ["pass", "✓"], failed: ["fail", "✗"], "not-run": ["skipped", "○"], error: ["fail", "✗"], warning: ["open", "!"], info: ["skipped", "i"] };
const badge = (state, text) => html("span", { class: `badge ${STATES[state][0]}` }, `${STATES[state][1]} ${text}`);
const section = (title, ...content) => [html("h3", {}, title), ...content];
const command = (text) => html("div", { class: "command" }, html("pre", { tabindex: 0 }, text), html("button", { type: "button" }, "Copy"));
const quoted = (text) => JSON.stringify(text);
const SERIES_OF_KIND = { attention: 0, mixer: 0, mlp: 1 };
const thumbnail = ({ request, size, png }) => html("figure", {},
  html("img", { src: `data:image/png;base64,${png}`, alt: `An image of request ${request}` }),
  html("figcaption", { class: "quiet" }, `request ${request}, ${size.join("×")}`));

function layerChart(title, blocks, usualLimit, first_fault) {
  const depth = 1 + Math.max(...blocks.map((block) => Number(block.name.match(/\.(\d+)/)?.[1] ?? -1)));
  const labels = ["in", ...Array(depth).keys(), "out"];
  const series = ["attention or mixer", "MLP", "norms, sums and the rest"].map((name) => ({ name, values: labels.map(() => null) }));
  const firstOfLayers = blocks.findIndex((block) => /\.\d+/.test(block.name));
  const column = (name) => (/\.\d+/.test(name) ? Number(name.match(/\.(\d+)/)[1]) + 1 : blocks.findIndex((block) => block.name === name) < firstOfLayers ? 0 : depth + 1);
  const notes = [];
  for (const block of blocks) {
    // Reports of earlier releases have no kinds.
    const kind = block.kind ?? (/attn$/.test(block.name) ? "attention" : /mlp$/.test(block.name) ? "mlp" : "");
    const { values } = series[SERIES_OF_KIND[kind] ?? 2], at = column(block.name);
    values[at] = Math.max(values[at] ?? 0, block.prefill ?? 0, block.decode ?? 0);
    if (block.faulty) notes[at] ??= `faulty: ${block.name} (prefill ${number(block.prefill)}, decode ${number(block.decode)}, worst row ${number(block.worst_row)})`;
  }
  const score = (block) => Math.max(block.prefill ?? 0, block.decode ?? 0);
  const faulty = blocks.find((block) => block.faulty && `${block.name}.`.startsWith(`${first_fault}.`));
  const judged = faulty ?? blocks.reduce((a, b) => (score(a) >= score(b) ? a : b));
  const limit = judged.limit ?? usualLimit;
  return lineChart({
    title, note: `Each block's error on the engine's own input, as a multiple of the noise floor. The limit is ${limit} for ${judged.name}; it is wider where there are few tokens.`,
    xName: "layer", labels, series, notes, least: 0.1,
    rules: [{ at: 1, name: "floor" }, { at: limit, name: "limit" }],
    marks: faulty ? [{ at: column(faulty.name), name: "first fault" }] : [],
  });
}

function comparisonChart({ blocks, first_difference }, names) {
  const start = blocks.findIndex((block) => block.name === first_difference);
  return lineChart({
    title: "Both engines, module by module", note: "Each module's error on the same tokens, as a multiple of the noise floor.",
    xName: "module", labels: [...blocks.keys()], least: 0.1, rules: [{ at: 1, name: "floor" }],
    series: ["first", "second"].map((side, at) => ({ name: names?.[at] ? `${side}: ${names[at]}` : `${side} engine`, values: blocks.map((block) => block[side]) })),
    notes: blocks.map((block) => block.name),
    marks: start < 0 ? [] : [{ at: start, name: "first difference" }],
  });
}

const logitChart = (depths) => lineChart({
  title: "Logits per layer", note: "KL from the FP32 reference, with each layer's hidden state read through the head.",
  xName: "layer", labels: [...depths.keys()], least: 1e-14,
  series: [{ name: "engine", values: depths.map((depth) => depth.kl) }, { name: "noise floor", values: depths.map((depth) => depth.floor) }],
  notes: depths.map((depth) => `${Math.round(100 * depth.agreement)}% of top tokens agree`),
});

const trendChart = (points) => lineChart({
  title: "Over the nights", note: "KL as a multiple of the noise floor. A healthy engine is at about 1. A cross marks a run that did not pass.",
  xName: "run", labels: points.map((point) => point.started.slice(5, 10)), least: 0.1,
  series: [{ name: "KL ÷ floor", values: points.map((point) => point.kl_ratio) }], rules: [{ at: 1, name: "floor" }],
  marks: points.flatMap((point, at) => (point.verdict === "pass" ? [] : [{ at, name: "✗" }])),
  notes: points.map((point) => `${point.verdict} on ${point.version} ${point.commit?.slice(0, 9) ?? ""}`),
});

function tokenByToken(text) {
  const readout = html("output", { "aria-live": "polite" });
  const shown = (token) => token.replaceAll("\n", "↵");
  const top = (choices) => choices.map(([token, logprob]) => `${quoted(token)} ${logprob}`).join("   ") || "not kept";
  const tokens = text.tokens.map((token, index) => {
    const choice = text.choices.find((one) => one.index === index);
    if (!choice) return html("span", { class: "token" }, shown(token));
    const sign = { fault: "✗", "near-tie": "≈", sampled: "~" }[choice.kind];
    const button = html("button", { type: "button", class: `token ${choice.kind}`, "aria-label": `${choice.kind}: ${token}` }, shown(token), sign, choice.kind !== "sampled" && html("span", { class: "prompt" }, shown(choice.truth_top[0][0])));
    const tell = () => {
      readout.textContent = printable(`Token ${index}, ${choice.kind}: margin ${choice.margin}, noise ${choice.noise}\nengine:    ${top(choice.engine_top)}\nreference: ${top(choice.truth_top)}`);
    };
    button.addEventListener("focus", tell);
    button.addEventListener("click", tell);
    return button;
  });
  return html("div", { class: "text" }, html("p", {}, html("span", { class: "prompt" }, `${text.request}: ${shown(text.prompt)}`), tokens), readout);
}

function caseBody(data, anchor) {
  const { evidence } = data, { parting, quantisation } = evidence;
  const list = (lines) => lines.length > 0 && html("ul", {}, lines.map((line) => html("li", {}, line)));
  const ran = Object.values(data.checks).filter((state) => state !== "not-run").length;
  const pairs = (entries) => html("dl", {}, entries.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
  const files = data.checkpoints.map((one) => `${one.role}: ${one.source} ${one.revision ?? ""}\n${Object.entries(one.files).map(([name, hash]) => `  ${hash}  ${name}`).join("\n")}`);
  return html("div", { class: "body" },
    (data.cause || data.next_step) && html("div", { class: "diagnosis" },
      data.cause && html("p", {}, html("strong", {}, ["inconclusive", "unsupported"].includes(data.verdict) ? "No judgement: " : "Cause: "), data.cause),
      data.known_bug && html("p", {}, data.known_bug),
      data.next_step && [html("p", {}, html("strong", {}, "Next:")), command(data.next_step)]),
    quantisation && section("What quantising cost", html("p", {}, `Against ${quantisation.against}. This is no fault of the engine.`), list(data.cost_lines)),
    section(quantisation ? "The engine, against transformers on the same quantised weights" : "Checks",
      html("table", { class: "checks" }, data.check_rows.map(([name, state, meaning, figure]) => (ran > 1 || state !== "not-run") && html("tr", {},
        html("td", {}, badge(state, `${name}: ${state.replace("-", " ")}`)), html("td", { class: "quiet" }, `Tests that ${meaning}`), html("td", {}, figure))))),
    html("p", { class: "quiet" }, `${data.coverage_line}. A limit is wider where there are few tokens. `, html("a", { href: `#${anchor}` }, "Link to this case")),
    html("p", { class: "quiet terms" }, data.terms.map(([term, meaning]) => [html("b", {}, term), `: ${meaning}. `])),
    data.first_fault && html("p", {}, html("strong", {}, "First faulty module: "), html("code", {}, data.first_fault)),
    data.known_fault && html("p", {}, html("strong", {}, "Expected: "), data.known_fault),
    list([...data.symptoms, ...data.notes]),
    data.covered && folded(`Covered: ${data.covered}`, data.not_covered.length > 0 && html("div", {}, html("p", {}, "Not covered:"), list(data.not_covered))),
    data.bisect.length > 0 && section("Bisect", html("ul", { class: "bisect" }, data.bisect.map((line) => html("li", {}, line)))),
    evidence.comparison && section(`Against ${evidence.comparison.first_case}`, html("p", {}, data.comparison_lines.join(" ")),
      evidence.comparison.blocks.length > 0 && html("div", { class: "charts" }, comparisonChart(evidence.comparison, data.engine_names))),
    html("div", { class: "charts" },
      evidence.tower && layerChart("Error by layer of the vision tower", evidence.tower, evidence.block_limit, data.first_fault),
      evidence.blocks.length > 0 && layerChart("Error by layer", evidence.blocks, evidence.block_limit, data.first_fault),
      evidence.error_map && errorMap(evidence.error_map, evidence.row_limit),
      evidence.layer_logits.length > 0 && logitChart(evidence.layer_logits),
      data.trend.length > 1 && trendChart(data.trend)),
    parting && !parting.near_tie && section("Where the texts part", pairs([["after", parting.shared], ["engine", parting.engine], ["reference", parting.reference]].map(([name, text]) => [name, html("code", {}, quoted(text))]))),
    evidence.images && section("Images", html("div", { class: "images" }, evidence.images.map(thumbnail))),
    evidence.texts.length > 0 && section("Token by token",
      html("p", { class: "quiet" }, "The engine's text. Where the reference would choose another token, that follows in grey, after ≈ for a near-tie or ✗ for a fault; ~ is a sampled token. Choose one to see both sides' top choices."),
      evidence.texts.map(tokenByToken)),
    data.command && data.command !== data.next_step && section("To repeat it", command(data.command)),
    folded("Every finding", list(data.findings.map(([severity, code, text]) => [badge(severity, code), " ", text]))),
    folded("Measurements", table(["name", "value", "limit"], [...Object.entries(data.metrics), ["seconds", data.seconds]].map(([name, value]) => [name, value, evidence.limits?.[name]]))),
    folded("Engine settings and files", html("pre", {}, [JSON.stringify({ ...data.engine.settings, ...data.engine.environment }, null, 1), ...files].join("\n\n"))),
    data.log && folded(data.log_cut ? `Engine log (its end; all of it is in ${data.log_cut})` : "Engine log", html("pre", { tabindex: 0 }, data.log.replaceAll("\r", "\n"))));
}
