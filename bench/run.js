// npm run bench -- [--rounds N] [--only a,b] [--without-incumbent] [--tiny] [--write]
const fs = require('node:fs');
const path = require('node:path');
const { parseArgs } = require('node:util');
const { drawChart } = require('./support/chart');
const { describeRun, toRows, toTable } = require('./support/report');
const { INCUMBENT, Rig } = require('./support/rig');

/** Each resolves with `[metric, contender, figure]` samples, and throws if a call goes astray. */
const SCENARIOS = {
  ...require('./scenarios/start'),
  ...require('./scenarios/calls'),
  ...require('./scenarios/changes'),
  ...require('./scenarios/memory'),
  ...require('./scenarios/scale'),
  ...require('./scenarios/server'),
  ...require('./scenarios/http-server'),
  ...require('./scenarios/http'),
  ...require('./scenarios/agent'),
  ...require('./scenarios/tcp'),
  ...require('./scenarios/linkerd'),
  ...require('./scenarios/auto'),
};

/** What a scenario is told of the round. */
function roundOf(round, options) {
  /** In an order that changes each round, so that going first favours nobody. */
  const contenders = (...all) => {
    const list = all.filter(name => name !== INCUMBENT || !options['without-incumbent']);
    return list.map((_, i) => list[(i + round) % list.length]);
  };
  /** Runs `measure`, which gives figures by metric, with a rig of its own for each contender. */
  const each = async (all, measure) => {
    const samples = [];
    for (const contender of contenders(...all)) {
      const attempt = () => Rig.run(rig => measure(rig, contender));
      const figures = await attempt().catch(cause => {
        if (contender !== INCUMBENT) throw new Error(`${contender} failed`, { cause });
        // It sometimes fails a call under load, which should not cost the whole run.
        console.error(`${contender} failed, and is given one more try: ${cause.message}`);
        return attempt();
      });
      for (const [metric, value] of Object.entries(figures))
        samples.push([metric, contender, value]);
    }
    return samples;
  };
  return { contenders, each, size: (full, tiny) => (options.tiny ? tiny : full) };
}

function writeDocs(report, rows) {
  const page = path.join(__dirname, '../docs/performance.md');
  const section = /(?<=<!-- results -->\n)[^]*(?=<!-- end of results -->)/;
  fs.writeFileSync(page, fs.readFileSync(page, 'utf8').replace(section, `\n${report}\n\n`));
  fs.writeFileSync(page.replace(/md$/, 'svg'), drawChart(rows));
}

async function main() {
  const flag = { type: 'boolean' };
  const text = { type: 'string' };
  const { values: options } = parseArgs({
    options: { rounds: text, only: text, 'without-incumbent': flag, tiny: flag, write: flag },
  });
  const rounds = Number(options.rounds ?? (options.tiny ? 1 : 5));
  if (!(Number.isInteger(rounds) && rounds > 0)) throw new Error('--rounds takes a count');
  const names = options.only?.split(',') ?? Object.keys(SCENARIOS);
  if (!names.every(name => Object.hasOwn(SCENARIOS, name))) {
    throw new Error(
      `The scenarios are ${Object.keys(SCENARIOS).join(', ')}; sidecar needs Linux and ENVOY_BIN`,
    );
  }
  if (options.write && (options.only || options.tiny || options['without-incumbent'])) {
    throw new Error('--write needs a whole run');
  }

  const results = {};
  for (let round = 0; round < rounds; round++) {
    for (const name of names) {
      const start = performance.now();
      for (const [metric, contender, value] of await SCENARIOS[name](roundOf(round, options))) {
        ((results[metric] ??= [])[round] ??= {})[contender] = value;
      }
      const seconds = Math.round((performance.now() - start) / 1000);
      console.error(`round ${round + 1} of ${rounds}: ${name} passed in ${seconds} s`);
    }
  }
  if (options.tiny) return;
  const rows = toRows(results);
  const report = `${toTable(rows)}\n\n${describeRun(rounds)}`;
  console.log(report);
  if (options.write) writeDocs(report, rows);
}

main().catch(error => {
  console.error(error);
  process.exitCode = 1;
});
