'use strict';

// One table of routing and filter cases, run on every adapter. cases/words.js says how to write one.
//
//   ADAPTER=server CASE='rate limit' node test/adapters/adapters.test.js
const fs = require('node:fs');
const { isDeepStrictEqual } = require('node:util');
const t = require('tap');
const { startBackends } = require('./drivers/backends');
const linkerd = require('./drivers/linkerd');
const xds = require('./drivers/xds');

const CASES = fs
  .readdirSync(`${__dirname}/cases`)
  .filter(file => file !== 'words.js')
  .flatMap(file => require(`./cases/${file}`));
const ADAPTER = new RegExp(process.env.ADAPTER ?? '');
const CASE = new RegExp(process.env.CASE ?? '');

const RUNS = [
  ...Object.entries(xds).flatMap(([adapter, driver]) =>
    ['grpc', 'envoy'].map(profile => ({ adapter, driver, profile })),
  ),
  ...Object.entries(linkerd).map(([adapter, driver]) => ({ adapter, driver })),
];

/** Whether something with an optional `on` and `profile` applies to this run. */
const concerns = ({ on, profile }, run) =>
  (!on || on.includes(run.driver.standsFor ?? run.adapter)) &&
  (!profile || profile === run.profile);

function outcomeFor(run, { but = [], ...usual }) {
  const exception = [but].flat().find(each => concerns(each, run));
  if (exception && !exception.because) throw new Error('An exception must give its reason');
  return exception ?? usual;
}

/** Only the headers that `wanted` names. A value that matches its pattern is given as that. */
function pick(headers = {}, wanted = {}) {
  const entries = Object.entries(wanted).map(([name, pattern]) => {
    const value = headers[name] === undefined ? null : String(headers[name]).replaceAll(', ', ',');
    const matches = pattern instanceof RegExp && value !== null && pattern.test(value);
    return [name, matches ? pattern : value];
  });
  return Object.fromEntries(entries);
}

/** Sends a request, and gives what happened and what should have, both in the driver's terms. */
async function attempt(driver, send, backends, request, outcome) {
  const { path = '/shop.Orders/Get', times = 1, session, limiter, ...rest } = request;
  const headers = { ...request.headers };
  if (session) headers.cookie = `sid=${btoa(`${backends.addressOf(session, driver)};${session}`)}`;
  backends.reset(limiter);
  const answers = [];
  for (let i = 0; i < times; i++) answers.push(await send({ ...rest, path, headers }));
  if (!answers[0]) return undefined;

  const distinct = list => [...new Set(list)].sort().join(' ');
  const { arrivals } = backends;
  const found = {
    to: distinct(answers[0].to ?? arrivals.map(({ name }) => name)),
    status: distinct(answers.map(({ status }) => status)),
  };
  const wanted = { to: outcome.to ?? '', status: String(driver.statusOf(outcome)) };
  const compare = (key, value) => {
    if (!outcome[key] || driver.sendsNothing) return;
    found[key] = value;
    wanted[key] = outcome[key];
  };
  compare('saw', pick(arrivals[0]?.headers, outcome.saw));
  compare('got', pick(answers[0].headers, outcome.got));
  compare('body', answers[0].body);
  compare(
    'asked',
    backends.limiter.requests.flatMap(({ descriptors }) => descriptors),
  );
  return { found, wanted };
}

/** Runs the cases that concern one adapter, and gives the result of each try. */
async function runCases(t, run, backends) {
  const open = await run.driver.start(t, backends, run.profile);
  const cases = CASES.filter(each => concerns(each, run) && CASE.test(each.name));
  // They are opened together, so that their configuration takes one exchange with the client.
  const senders = await Promise.all(cases.map(each => open(each, `case-${CASES.indexOf(each)}`)));
  const results = [];
  for (const [i, { name, tries }] of cases.entries()) {
    for (const [index, [request, outcomes]] of tries.entries()) {
      if (!concerns(request, run)) continue;
      const outcome = outcomeFor(run, outcomes);
      const result = await attempt(run.driver, senders[i], backends, request, outcome).catch(
        error => ({ found: error.stack, wanted: outcome }),
      );
      if (result) results.push({ title: `${name}, try ${index}`, ...result });
    }
  }
  return results;
}

// It is one test, which on a loaded machine outlasts tap's default of 30 s.
t.setTimeout(300_000);
t.test('every adapter routes and filters alike', { timeout: 300_000 }, async t => {
  const names = CASES.map(({ name }) => name);
  t.strictSame(names, [...new Set(names)], 'each case has a name of its own');
  const backends = await startBackends(t);
  for (const run of RUNS) {
    const title = run.profile ? `${run.adapter}, under the profile ${run.profile}` : run.adapter;
    if (!ADAPTER.test(title)) continue;
    await t.test(title, async t => {
      const results = await runCases(t, run, backends);
      // tap's assertions are slow, and there are thousands of tries, so only a failure gets one.
      const failed = results.filter(({ found, wanted }) => !isDeepStrictEqual(found, wanted));
      for (const { title, found, wanted } of failed) t.strictSame(found, wanted, title);
      t.equal(failed.length, 0, `${results.length} tries have their outcomes`);
    });
  }
});
