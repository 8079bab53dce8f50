'use strict';

const t = require('tap');
const { URL, startOrders } = require('../../support/forwarding');

t.test('a response has its own headers, however like the last one’s they are', async t => {
  const { backend, fetch } = await startOrders(t);
  const long = 'x'.repeat(100);
  const cases = [
    [['X-A', 'one', 'X-B', 'caf\xe9'], { 'x-a': 'one', 'x-b': 'caf\xe9' }],
    [['X-A', 'onE', 'X-C', 'caf\xe8'], { 'x-a': 'onE', 'x-c': 'caf\xe8' }],
    [['x-a', `${long}1`], { 'x-a': `${long}1` }],
    [['x-a', `${long}2`, 'x-a', 'X-A'], { 'x-a': `${long}2, X-A` }],
    [['X-A', '1', 'Connection', 'keep-alive', 'Connection', 'X-A', 'X-B', '2'], { 'x-b': '2' }],
    [[], {}],
  ];
  for (const [sent, expected] of cases) {
    backend.handler = (req, res) => {
      for (let i = 0; i < sent.length; i += 2) res.appendHeader(sent[i], sent[i + 1]);
      res.end();
    };
    const response = await fetch(URL);
    await response.arrayBuffer();
    const own = [...response.headers].filter(([name]) => /^x-.$/.test(name));
    t.strictSame(Object.fromEntries(own), expected);
  }
});
