import type { ChannelOptions } from '@grpc/grpc-js';
import { policies } from '../lb/policies';
import type { ConfigSource } from '../resources/model/config-source';
import type { Rules } from '../resources/profile';
import type { ServerFeatures } from '../resources/server-features';
import type { ValidationContext } from '../resources/validation';
import { ServerChannel } from '../rpc/server-channel';
import type { ServerConfig } from '../rpc/server-config';
import { DiscoveryStream } from '../sources/grpc/discovery-stream';
import type { Environment } from '../util/environment';
import { Store } from '../watchers/store/store';
import type { Node } from '../wire/requests';

/** What all of a client's servers have in common. */
export interface ServerSettings {
  readonly node: Node;
  readonly rules: Rules;
  readonly filters: ValidationContext['filters'];
  readonly admit: NonNullable<ValidationContext['admit']>;
  readonly tls: ValidationContext['tls'];
  /** Unset if there is no ADS server, or if it depends on which one a name goes to. */
  readonly adsIsDelta: boolean | undefined;
  readonly serverListenerTemplate?: string;
  readonly maxResponseBytes: number;
  readonly channelOptions: ChannelOptions;
  readonly env: Environment;
}

export function contextOf(
  { rules, filters, admit, tls, adsIsDelta, serverListenerTemplate }: ServerSettings,
  features: ServerFeatures,
  server: number | undefined,
  source?: ConfigSource,
): ValidationContext {
  return {
    rules,
    features,
    server,
    source,
    admit,
    tls,
    adsIsDelta,
    filters,
    policies,
    serverListenerTemplate,
  };
}

/** One management server: its stream, and the store of what it has sent. */
export class Server {
  readonly channel: ServerChannel;
  readonly stream: DiscoveryStream;
  readonly store: Store;

  constructor(
    /** Its place among the client's servers. */
    readonly id: number,
    readonly config: ServerConfig,
    readonly settings: ServerSettings,
  ) {
    const { node, rules, channelOptions, env } = settings;
    this.channel = new ServerChannel(config, channelOptions, env);
    this.stream = new DiscoveryStream(this.channel, node, rules, env);
    this.store = new Store(this.stream, contextOf(settings, config.features, id), env);
  }
}
