'use strict';

const { execFile } = require('node:child_process');
const { promisify } = require('node:util');
const t = require('tap');

t.setTimeout(300_000);

t.test('every benchmark scenario reaches the right backends, at a tiny size', async t => {
  const program = require.resolve('../../bench/run');
  const { stderr } = await promisify(execFile)(process.execPath, [program, '--tiny']);
  const sidecar = process.env.ENVOY_BIN && process.platform === 'linux';
  t.same(
    [...stderr.matchAll(/(\w+) passed/g)].map(([, name]) => name).join(),
    'start,oneRoute,manyRoutes,flip,endpoint,clusters,channels,regexes,delta,growth,server,' +
      `httpServer,rules,httpOneRoute,httpManyRoutes,${sidecar ? 'sidecar,' : ''}largeBody,agent,tcp,linkerdCall,linkerdEndpoint,auto`,
  );
});
