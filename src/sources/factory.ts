import type { ChannelOptions } from '@grpc/grpc-js';
import { BOOTSTRAP_FEATURES } from '../resources/bootstrap-features';
import type { Source } from '../resources/delivery';
import type {
  ApiTransport,
  ConfigSource,
  ServerFeatures,
  ServerRef,
} from '../resources/model/config-source';
import type { Rules } from '../resources/profile';
import { ClusterType } from '../resources/types';
import { ServerChannel, type XdsChannel } from '../rpc/server-channel';
import type { NodeIdentity, ServerConfig } from '../rpc/server-config';
import { atLeastOne } from '../util/collections';
import type { Environment } from '../util/environment';
import type { Node } from '../wire/requests';
import { FileSource } from './file';
import { type Candidate, PerTypeSource } from './grpc/per-type';
import { createRestSource } from './rest';
import { pathOf } from './services';

/** What all of a client's sources have in common. */
export interface SourceSettings {
  readonly node: Node;
  readonly rules: Rules;
  readonly maxResponseBytes: number;
  readonly channelOptions: ChannelOptions;
  readonly env: Environment;
}

/** What the bootstrap says of who we are, and of the servers that a source may name. */
export interface KnownServers {
  readonly node: NodeIdentity;
  resolve(server: ServerRef, kind: ApiTransport['kind'], features: ServerFeatures): ServerConfig;
}

/** Makes the source that a ConfigSource names. Sources that name one server share its channel. */
export class SourceFactory {
  private readonly channels = new Map<string, { channel: ServerChannel; users: number }>();
  private readonly borrowed = new Map<Source, readonly Candidate[]>();

  constructor(
    private readonly bootstrap: KnownServers,
    private readonly settings: SourceSettings,
    adsServers: readonly Candidate[],
  ) {
    for (const { config, channel } of adsServers) {
      this.channels.set(channelKey(config), { channel, users: 1 });
    }
  }

  checkServes({ transport }: ConfigSource, typeUrl: string): void {
    if (!('servers' in transport) || pathOf(typeUrl, transport.kind)) return;
    const isDeltaOnly = pathOf(typeUrl, 'DELTA_GRPC') !== undefined;
    throw new Error(`that type is served only by ${isDeltaOnly ? 'DELTA_GRPC or ' : ''}ADS`);
  }

  create({ transport, description, features = BOOTSTRAP_FEATURES }: ConfigSource): Source {
    const { bootstrap, settings } = this;
    const { env, node, rules, maxResponseBytes } = settings;
    if (transport.kind === 'ads') throw new Error('it is not a source of its own');
    if (transport.kind === 'file') return new FileSource(transport, env, maxResponseBytes);
    const { kind, nodeOnFirstMessageOnly } = transport;
    const servers = transport.servers.map(server => ({
      ...bootstrap.resolve(server, kind, features),
      nodeOnFirstMessageOnly,
    }));
    if (kind === 'REST') {
      return createRestSource(description, transport, servers, { bootstrap, settings });
    }
    const candidates = servers.map(server => this.borrow(server));
    const source = new PerTypeSource(description, atLeastOne(candidates), node, rules, env);
    this.borrowed.set(source, candidates);
    return source;
  }

  /** Gives back the channels of a source that has been closed. */
  release(source: Source): void {
    for (const { config } of this.borrowed.get(source) ?? []) {
      const key = channelKey(config);
      const shared = this.channels.get(key);
      if (shared && --shared.users === 0) this.channels.delete(key);
    }
    this.borrowed.delete(source);
  }

  /** Where load reports go for the clusters that a source has sent. */
  loadReportChannel(source: Source): XdsChannel | undefined {
    return source instanceof PerTypeSource ? source.linkFor(ClusterType.typeUrl) : undefined;
  }

  private borrow(config: ServerConfig): Candidate {
    const { channelOptions, env } = this.settings;
    const key = channelKey(config);
    const shared = this.channels.get(key) ?? {
      channel: new ServerChannel(config, channelOptions, env),
      users: 0,
    };
    shared.users++;
    this.channels.set(key, shared);
    return { config, channel: shared.channel };
  }
}

/** It is equal only for the same address with the same credentials and metadata. */
function channelKey(config: ServerConfig): string {
  return JSON.stringify({
    ...config,
    apiType: undefined,
    nodeOnFirstMessageOnly: undefined,
    features: undefined,
  });
}
