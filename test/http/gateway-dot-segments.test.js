'use strict';

const t = require('tap');
const { startGateway } = require('../support/gateway');

const DOTS = ['.', '..', '%2e', '.%2E', '%2e%2e'];
const PARAMETERS = [';', ';a=b', '%3b', '%3Ba=b'];

t.test('a dot segment with parameters is refused, however it is spelt', async t => {
  const paths = DOTS.flatMap(dots => PARAMETERS.map(parameters => `/a/${dots}${parameters}/b`));
  for (const normalize_path of [false, true]) {
    const { backend, statusOf } = await startGateway(t, { normalize_path });
    for (const path of paths) t.equal(await statusOf(path), 400, path);
    t.equal(await statusOf('/a/b..%3bc/d;e'), 200, 'other segments may have parameters');
    t.same(
      backend.requests.map(({ url }) => url),
      ['/a/b..%3bc/d;e'],
    );
  }
});
