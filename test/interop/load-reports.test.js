'use strict';

const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { service } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { until } = require('../support/caller');
const { testBothVariants } = require('../support/mesh');
const { reportLoad } = require('../support/orca');
const { startGoMesh } = require('./support/mesh');

const total = (items, read) => items.reduce((sum, item) => sum + Number(read(item) ?? 0), 0);

testBothVariants(t, "Envoy's Go bindings read every count as we meant it", async (t, apiType) => {
  const { controlPlane, dial } = await startGoMesh(t, { apiType });
  const blue = await startBackend(t, 'blue');
  blue.failWith(status.INTERNAL, { times: 5 });
  reportLoad(blue, { cpu: 0.5, named: { queue: 2 } });
  const locality = { region: 'eu', zone: 'a', subZone: 'rack' };
  await controlPlane.setSnapshot(
    service('orders', [{ ...locality, backends: [blue] }], {
      cluster: {
        lrs_server: { self: {} },
        lrs_report_endpoint_metrics: ['cpu_utilization', 'named_metrics.*'],
      },
      endpoints: {
        policy: { drop_overloads: [{ category: 'shed', drop_percentage: { numerator: 25 } }] },
      },
    }),
  );

  const { blue: succeeded, UNAVAILABLE: dropped } = await dial('orders').tally(200);

  const { loadReports } = controlPlane;
  const clusters = () => loadReports.flatMap(report => report.clusterStats ?? []);
  const localities = () => clusters().flatMap(stats => stats.upstreamLocalityStats ?? []);
  const counts = () => ({
    succeeded: total(localities(), load => load.totalSuccessfulRequests),
    failed: total(localities(), load => load.totalErrorRequests),
    dropped: total(clusters(), stats => stats.totalDroppedRequests),
  });
  await until(() => total(Object.values(counts()), count => count) >= 200);

  const sent = succeeded + 5;
  t.strictSame(counts(), { succeeded, failed: 5, dropped });
  t.equal(
    total(localities(), load => load.totalIssuedRequests),
    sent,
  );
  t.equal(
    total(localities(), load => load.cpuUtilization?.totalMetricValue),
    sent / 2,
  );
  t.equal(
    total(localities(), load => load.loadMetricStats?.[0].totalMetricValue),
    sent * 2,
  );
  t.equal(
    total(clusters(), stats => stats.droppedRequests?.[0].droppedCount),
    dropped,
  );
  t.strictSame(localities()[0].locality, locality);
  t.match(clusters()[0], { clusterName: 'orders', loadReportInterval: /^[\d.]+s$/ });
  t.ok(loadReports[0].node.clientFeatures.includes('envoy.lrs.supports_send_all_clusters'));
  t.notOk(loadReports[1].node, 'only the first request carries the node');
});
