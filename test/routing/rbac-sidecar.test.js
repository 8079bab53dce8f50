'use strict';

const t = require('tap');
const { startSidecar } = require('../support/sidecar');
const { LISTENER, runCases } = require('./rbac-cases');

t.test('a served port decides by every form of rule', async t => {
  const { push, port } = await startSidecar(t);
  t.notOk((await push(LISTENER)).errorDetail);
  await runCases(t, port, 403);
});
