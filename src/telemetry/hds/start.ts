import { RULES } from '../../resources/profile';
import type { ValidationContext } from '../../resources/validation';
import { ServerChannel } from '../../rpc/server-channel';
import type { ServerConfig } from '../../rpc/server-config';
import type { SourceSettings } from '../../sources/factory';
import { Rotation } from '../../sources/grpc/per-type';
import { Assignment } from './assignment';
import { HealthReporter } from './reporter';
import { MAX_SPECIFIER_BYTES } from './specifier';

/** Checks endpoints for the first of `servers` that works, on a connection of its own. */
export function startHds(
  servers: readonly ServerConfig[],
  { node, channelOptions, env }: SourceSettings,
  base: ValidationContext,
  owner: ConstructorParameters<typeof Assignment>[0],
): HealthReporter | undefined {
  const options = { ...channelOptions, 'grpc.max_receive_message_length': MAX_SPECIFIER_BYTES };
  const [first, ...others] = servers.map(config => ({
    config,
    channel: new ServerChannel(config, options, env),
  }));
  if (!first) return undefined;
  // The other profile skips a check that cannot be run, and the report would then mislead.
  const context = { ...base, rules: RULES.envoy, features: first.config.features };
  const channel = new Rotation([first, ...others]);
  return new HealthReporter(channel, node, new Assignment(owner), context, env);
}
