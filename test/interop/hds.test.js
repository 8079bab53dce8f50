'use strict';

const t = require('tap');
const { refusingAddress } = require('../support/backend');
const { until } = require('../support/caller');
const { apiSource, inline, managementClusters, startEnvoyClient } = require('../support/envoy');
const { assigned, endpoint, specifier } = require('../support/hds');
const { startHttpBackend } = require('../support/http');
const { scratch } = require('../support/scratch');
const { startGoCollector } = require('./support/collector');

/** Resolves with the first report that has these statuses. */
const reportOf = ({ health }, ...statuses) =>
  until(() =>
    health
      .map(({ message }) => message.endpoint_health_response)
      .find(
        report => `${report?.endpoints_health.map(each => each.health_status)}` === `${statuses}`,
      ),
  );

t.test('a Go server assigns endpoints and is told their health, across a restart', async t => {
  const first = await startGoCollector(t);
  const up = await startHttpBackend(t);
  const down = await refusingAddress(t);
  const { warnings } = startEnvoyClient(t, scratch(t), {
    node: { id: 'checker', cluster: 'test' },
    static_resources: { clusters: [inline(managementClusters({ ...first, restPort: 1 })[0])] },
    hds_config: apiSource('GRPC'),
  });
  const locality = { region: 'eu', zone: 'a', sub_zone: '1' };
  const locality_endpoints = [{ locality, endpoints: [up, down].map(endpoint) }];
  const wanted = specifier(
    assigned('web', [], {}, { locality_endpoints }),
    assigned('db', [up], { tcp_health_check: {} }),
  );

  const { message } = await until(() => first.health[0]);
  t.has(message.health_check_request, {
    node: { id: 'checker', cluster: 'test' },
    capability: { health_check_protocols: ['HTTP', 'TCP'] },
  });
  await first.assign(wanted);
  const healthy = { endpoint: endpoint(up), health_status: 'HEALTHY' };
  const unhealthy = { endpoint: endpoint(down), health_status: 'UNHEALTHY' };
  t.strictSame(await reportOf(first, 'HEALTHY', 'UNHEALTHY', 'HEALTHY'), {
    endpoints_health: [healthy, unhealthy, healthy],
    cluster_endpoints_health: [
      {
        cluster_name: 'web',
        locality_endpoints_health: [{ locality, endpoints_health: [healthy, unhealthy] }],
      },
      {
        cluster_name: 'db',
        locality_endpoints_health: [{ locality: {}, endpoints_health: [healthy] }],
      },
    ],
  });
  t.same(warnings, []);

  await first.kill();
  up.handler = (_, res) => res.writeHead(503).end();
  const second = await startGoCollector(t, first.port);
  t.equal((await until(() => second.health[0])).message.health_check_request.node.id, 'checker');
  await second.assign(wanted);
  await reportOf(second, 'UNHEALTHY', 'UNHEALTHY', 'HEALTHY');
  t.same(
    [...first.health, ...second.health].flatMap(({ problems }) => problems),
    [],
  );
});
