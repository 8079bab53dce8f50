import { RULES } from '../resources/profile';
import { ServerChannel } from '../rpc/server-channel';
import type { ServerConfig } from '../rpc/server-config';
import { type Candidate, Rotation } from '../sources/grpc/per-type';
import { Assignment } from '../telemetry/hds/assignment';
import { HealthReporter } from '../telemetry/hds/reporter';
import { MAX_SPECIFIER_BYTES } from '../telemetry/hds/specifier';
import type { Mesh } from './mesh';
import { contextOf } from './server';

/** Checks endpoints for the first of `servers` that works, on a connection of its own. */
export function startHds(servers: readonly ServerConfig[], mesh: Mesh): HealthReporter | undefined {
  const { settings, env } = mesh;
  const options = {
    ...settings.channelOptions,
    'grpc.max_receive_message_length': MAX_SPECIFIER_BYTES,
  };
  const [first, ...others] = servers.map((config): Candidate => ({
    config,
    channel: new ServerChannel(config, options, env),
  }));
  if (!first) return undefined;
  // The other profile skips a check that cannot be run, and the report would then mislead.
  const context = contextOf({ ...settings, rules: RULES.envoy }, first.config.features, undefined);
  const link = new Rotation([first, ...others]);
  return new HealthReporter(link, settings.node, new Assignment(mesh), context, env);
}
