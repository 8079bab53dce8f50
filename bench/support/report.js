const os = require('node:os');
const { METRICS } = require('./metrics');
const { INCUMBENT, OURS, PLAIN, median } = require('./rig');

const CONTENDERS = [PLAIN, INCUMBENT, OURS];
const MACHINE = `${os.availableParallelism()} cores of ${os.cpus()[0].model.trim()}`;

function format(value) {
  const rounded = Math.abs(value) >= 100 ? Math.round(value) : Number(value.toPrecision(3));
  return rounded.toLocaleString('en-US');
}

function summarise(values, unit) {
  const known = values.filter(value => value !== undefined && !Number.isNaN(value));
  if (known.length === 0) return { text: '' };
  const [low, high] = [Math.min(...known), Math.max(...known)].map(format);
  const spread = low === high ? '' : ` (${low}–${high})`;
  return { value: median(known), text: `${format(median(known))}${unit}${spread}` };
}

/** `results` maps a metric's name to its rounds, each of which has a figure for each contender. */
function toRows(results) {
  return Object.entries(METRICS)
    .filter(([name]) => results[name])
    .map(([name, [label, unit, { judge, suffix, comparison, bound }]]) => {
      const rounds = results[name];
      const column = contender =>
        summarise(
          rounds.map(of => of[contender]),
          unit,
        );
      const verdict = summarise(rounds.map(judge), suffix || unit);
      const met = comparison === '≤' ? verdict.value <= bound : verdict.value >= bound;
      return {
        name,
        label,
        unit,
        figures: Object.fromEntries(CONTENDERS.map(contender => [contender, column(contender)])),
        ratio: suffix ? verdict.text : '',
        goal: `${comparison} ${format(bound)}${met || !verdict.text ? '' : ', **missed**'}`,
      };
    });
}

function toTable(rows) {
  return markdownTable(
    ['Scenario', 'Plain', 'grpc-js-xds', 'xds-mesh', 'Ratio', 'Goal'],
    rows.map(({ label, figures, ratio, goal }) => [
      label,
      ...CONTENDERS.map(contender => figures[contender].text),
      ratio,
      goal,
    ]),
  );
}

function markdownTable(head, rows) {
  const lines = [head, head.map(() => '---'), ...rows];
  const widths = lines[0].map((_, i) => Math.max(...lines.map(cells => cells[i].length)));
  const pad = (cell, i) => cell.padEnd(widths[i], cell === '---' ? '-' : ' ');
  return lines.map(cells => `| ${cells.map(pad).join(' | ')} |`).join('\n');
}

function describeRun(rounds) {
  const version = name => require(`${name}/package.json`).version;
  const software = `Node ${process.versions.node}, grpc-js ${version('@grpc/grpc-js')} and grpc-js-xds ${version('@grpc/grpc-js-xds')}`;
  return `Medians of ${rounds} rounds, with the lowest and highest in brackets. ${os.type()} on ${MACHINE}; ${software}.`;
}

module.exports = {
  CONTENDERS,
  MACHINE,
  describeRun,
  format,
  markdownTable,
  summarise,
  toRows,
  toTable,
};
