'use strict';

// The same application and requests, in a pod with Istio's sidecar and in one with xds-mesh/auto,
// under a live istiod. istio/README.md says what it needs, and how to run a part of it.

const fs = require('node:fs');
const path = require('node:path');
const t = require('tap');
const { ALLOWED } = require('./istio/differences');
const { Shop, assertNone } = require('./istio/shop');

t.setTimeout(1_200_000);

const CASES = path.join(__dirname, 'istio/cases');
const { AREA = '', PHASE = '', CASE = '', ISTIO_BIN } = process.env;
const skip = !ISTIO_BIN && "set ISTIO_BIN to a folder with Istio's pilot-discovery and pilot-agent";
/** Repeats of a warning are counted, and the count may be logged in a later phase than they were. */
const LATE_COUNT = / \d+ more .*in the last minute/;
const isWhole = !AREA && !PHASE && !CASE;
const isChosen = request => new RegExp(CASE).test(JSON.stringify(request));

t.test(
  'the docs list every difference from a sidecar that is allowed',
  { skip: !isWhole },
  async t => {
    const page = fs.readFileSync(require.resolve('../../docs/istio.md'), 'utf8');
    for (const name of Object.keys(ALLOWED)) t.ok(page.includes(`| ${name} `), name);
  },
);

t.test('a pod with no sidecar cannot be told from one that has it', { skip }, async t => {
  const phases = fs
    .readdirSync(CASES)
    .filter(file => new RegExp(AREA).test(file))
    .flatMap(file => require(path.join(CASES, file)))
    .filter(phase => new RegExp(PHASE).test(phase.name));
  const shop = await Shop.open(t);

  for (const phase of phases) {
    await t.test(phase.name, { timeout: 300_000 }, async t => {
      try {
        await shop.enter(phase);
        await shop.compareAll(t, phase.requests?.filter(isChosen) ?? [], phase.pods);
        await phase.run?.(t, shop);
      } finally {
        const due = [LATE_COUNT, ...(phase.warnings ?? [])];
        const complaints = shop.complaints().filter(line => !due.some(each => each.test(line)));
        assertNone(t, complaints, 'nothing is NACKed, and there is no warning');
      }
    });
  }

  t.comment(`Istio ${shop.rig.istioVersion}: ${shop.compared} requests in ${phases.length} phases`);
  for (const [kind, count] of shop.allowed) t.comment(`${count} differ in: ${kind}`);
  if (isWhole) t.ok(shop.compared >= 100, 'at least 100 requests are compared');
});
