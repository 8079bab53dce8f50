'use strict';

const path = require('node:path');
const t = require('tap');
const { GoTool } = require('../support/go');
const { definitionsOf, differencesFromUpstream, loadSchema, nameOf } = require('../support/schema');

const go = new GoTool('describe', [], {}, 'linkerd');
t.teardown(() => go.close());

const root = loadSchema(path.join(__dirname, '../../../proto/linkerd'));
// The transport header is the sidecar's own, and the bindings do not have it.
root.remove(root.get('transport'));

t.test("every message, field and enum value in proto/linkerd agrees with Linkerd's", async t => {
  t.ok([...definitionsOf(root)].map(nameOf).includes('io.linkerd.proxy.inbound.Authz'));
  t.strictSame(await differencesFromUpstream(go, root), []);
});

t.test("every field of Linkerd's is read, or is refused or skipped by name", async t => {
  const messages = [...definitionsOf(root)].filter(({ fields }) => fields);
  const upstream = await go.send('describe', messages.map(nameOf));
  const missing = messages.flatMap(ours =>
    Object.keys(upstream[nameOf(ours)].fields)
      .filter(name => !ours.fields[name])
      .map(name => `${nameOf(ours)}.${name}`),
  );
  t.strictSame(missing, []);
});
