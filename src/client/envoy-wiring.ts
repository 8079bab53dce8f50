// Starts what only an Envoy bootstrap has: static resources, metrics sinks and health discovery.
import type { EnvoyConfig } from '../bootstrap/config';
import { ServerChannel } from '../rpc/server-channel';
import { StaticSource } from '../sources/snapshot';
import { MetricsSink } from '../telemetry/metrics/sink';
import { EnvoyResources } from '../watchers/envoy/resources';
import type { Resources } from '../watchers/store/store';
import type { Mesh } from './mesh';
import type { XdsProvider } from './xds-provider';

/** Puts the bootstrap's Listeners and Clusters, and their sources, in front of `provider`'s own. */
export function envoyResources(envoy: EnvoyConfig, provider: XdsProvider): Resources {
  const { resources, context, sources, env } = provider;
  return new EnvoyResources(envoy, resources, context, statics =>
    sources.addStatic(new StaticSource(statics, env)),
  );
}

/** Returns the HDS reporter, if there is one. The sinks close with the mesh's own reporter. */
export function startReports(
  envoy: EnvoyConfig,
  { settings, context }: XdsProvider,
  mesh: Mesh,
): { close(): void } | undefined {
  const { node, channelOptions, env } = settings;
  for (const sink of envoy.metricsSinks) {
    const channel = new ServerChannel(sink.server, channelOptions, env);
    mesh.reporter.addExporter(sink, metrics => new MetricsSink(channel, sink, metrics, node, env));
  }
  if (!envoy.hds) return undefined;
  const { startHds } = require('../telemetry/hds/start') as typeof import('../telemetry/hds/start');
  return startHds(envoy.hds, settings, context, mesh);
}
