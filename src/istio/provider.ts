// Does the agent's part for an xDS client: its bootstrap, its certificate and its readiness.
import type { Bootstrap } from '../bootstrap';
import { Mesh } from '../client/mesh';
import type { XdsClientOptions } from '../client/xds-client';
import { XdsProvider } from '../client/xds-provider';
import type { ClustersDump, XdsDump } from '../inspect/dump';
import { WILDCARD } from '../resources/delivery';
import { ConfigSource } from '../resources/model/config-source';
import type { Secret } from '../resources/model/tls';
import type { ResourceType } from '../resources/resource-type';
import { ClusterType, ListenerType, SecretType } from '../resources/types';
import { Identity } from '../security/identity';
import { PathWatcher, stampOf } from '../sources/file/path-watcher';
import type { Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import type { Log } from '../util/log';
import { listSome, quote } from '../util/text';
import type { Subscriber, Subscription } from '../watchers/store/entry';
import { CertificateAuthority, type Credentials } from './ca';
import { serverConfig } from './istiod';
import { nodeOf, type NodeType } from './node';
import type { Pod } from './pod';
import { AgentSecrets, isAgent } from './secrets';

export type IstioMesh = Mesh<IstioProvider>;

export function createIstioMesh(
  pod: Pod,
  options: XdsClientOptions & { readonly nodeType?: NodeType },
  log: Log,
): IstioMesh {
  const bootstrap = bootstrapOf(pod, options.nodeType ?? 'sidecar', log);
  return new Mesh(
    options,
    log,
    (mesh, env) => new IstioProvider(pod, bootstrap, options, mesh, env),
  );
}

/**
 * What the mesh waits for before the pod may be called, or undefined once it is ready. It starts
 * the client if nothing has. A mesh that is not an IstioClient's has nothing to say.
 */
export function waitsFor(mesh: Mesh): string | undefined {
  if (mesh.isClosed) return `the ${mesh.clientName} is closed`;
  return mesh.provider instanceof IstioProvider ? mesh.provider.waitsFor() : undefined;
}

function bootstrapOf(pod: Pod, type: NodeType, log: Log): Bootstrap {
  // As in a sidecar, the first Listeners and Clusters are waited for however long they take.
  const ads = new ConfigSource({ kind: 'ads' }, 'ADS', 0);
  return {
    profile: 'envoy',
    servers: [serverConfig(pod, pod.discovery, 'XDS_HEADER_')],
    node: nodeOf(pod, type, log),
    listenerTemplate: '%s',
    isOwnSource: isAgent,
    envoy: {
      ads,
      lds: ads,
      cds: ads,
      staticClusters: new Map(),
      staticListeners: new Map(),
      staticSecrets: new Map(),
      injectedHeaders: new Map(),
      unreadable: [],
      runtimeLayers: [],
      metricsSinks: [],
      skipped: [],
    },
  };
}

interface Certificate {
  readonly identity: Identity<Credentials>;
  readonly secrets: AgentSecrets;
  close(): void;
}

export class IstioProvider extends XdsProvider {
  override readonly clientName = 'IstioClient';
  /** It is unset until the first subscription, before which a client does no I/O. */
  private certificate: Certificate | undefined;
  private isConfigured = false;

  constructor(
    readonly pod: Pod,
    bootstrap: Bootstrap,
    options: XdsClientOptions,
    mesh: Mesh,
    env: Environment,
  ) {
    super(bootstrap, options, mesh, env);
  }

  override start(): void {
    super.start();
    const { resources } = this;
    this.resources = {
      subscribe: <T>(
        type: ResourceType<T>,
        name: string,
        subscriber: Subscriber<T>,
        source?: ConfigSource,
      ): Subscription<T> => {
        const { secrets } = this.certify();
        const isOwn = source && type.typeUrl === SecretType.typeUrl && isAgent(source.transport);
        if (!isOwn) return resources.subscribe(type, name, subscriber, source);
        return secrets.subscribe(name, subscriber as Subscriber<Secret>) as Subscription<T>;
      },
    };
  }

  /** Once it is configured it stays so, as a sidecar does when istiod is down. */
  waitsFor(): string | undefined {
    // The first subscription to anything asks for everything, for as long as the client lasts.
    if (!this.certificate) {
      this.resources.subscribe(ListenerType, WILDCARD, { changed: () => undefined }).cancel();
    }
    const current = this.certify().identity.current();
    if (current instanceof XdsError) return current.message;
    const missing = this.isConfigured ? undefined : this.missingConfiguration();
    this.isConfigured = !missing;
    return missing;
  }

  override *dumpSteps(
    clusters: ClustersDump,
    options: { values: boolean },
  ): Generator<void, XdsDump> {
    const dump = yield* super.dumpSteps(clusters, options);
    return { ...dump, istio: { identity: this.certificate?.identity.describe() } };
  }

  override close(): void {
    this.certificate?.close();
    super.close();
  }

  private missingConfiguration(): string | undefined {
    for (const { store } of this.servers) {
      const why = store.error ? `: ${store.error.message}` : '';
      for (const table of [store.tableOf(ClusterType), store.tableOf(ListenerType)]) {
        if (!table.wildcardAnswered) return `istiod has not sent its ${table.type.label}s${why}`;
      }
      // With this one rejected, every caller would be refused.
      const inbound = store.tableOf(ListenerType).entries.get('virtualInbound');
      if (inbound?.ownError && !inbound.held) return inbound.ownError.message;
      for (const { type, entries } of store.tables.values()) {
        // A Cluster or Listener that is asked for by name, and was not among them all, may never come.
        if (type.fullState) continue;
        const awaited = [...entries.values()].filter(
          ({ name, status }) => status === 'REQUESTED' && name !== WILDCARD,
        );
        if (awaited.length === 0) continue;
        return `istiod has not sent ${type.label} ${listSome(awaited, ({ name }) => quote(name))}${why}`;
      }
    }
    return undefined;
  }

  private certify(): Certificate {
    if (this.certificate) return this.certificate;
    const { pod, env } = this;
    const authority = new CertificateAuthority(pod, this.settings.channelOptions, env);
    const identity = new Identity(authority, env);
    const secrets = new AgentSecrets(identity, pod.mounts.crl);
    // Peers' roots come with a certificate, so a new mounted root is the cue to ask for one.
    const stamp = (): string => JSON.stringify(stampOf(pod.mounts.roots));
    let seen = stamp();
    const watcher = new PathWatcher(pod.mounts.roots, undefined, () => {
      if (identity.isAsking || stamp() === seen) return;
      seen = stamp();
      identity.renewSoon();
    });
    const close = (): void => {
      watcher.close();
      identity.close();
      authority.close();
    };
    return (this.certificate = { identity, secrets, close });
  }
}
