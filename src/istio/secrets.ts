// The secrets that a sidecar gets from its agent: the workload's certificate, the mesh's roots, and
// the files that a DestinationRule or a Gateway names.
import { existsSync } from 'node:fs';
import { resolve } from 'node:path';
import type { Transport } from '../resources/model/config-source';
import type { FixedRoots, Pem, Secret } from '../resources/model/tls';
import type { Identity } from '../security/identity';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import type { Subscriber, Subscription } from '../watchers/store/entry';
import { failedSubscription } from '../watchers/store/store';
import type { Credentials } from './ca';

/** Whether a source is the agent's SDS server, as istiod names it. */
export function isAgent(transport: Transport): boolean {
  if (!('servers' in transport) || transport.forFilter) return false;
  return transport.servers.every(server => 'cluster' in server && server.cluster === 'sds-grpc');
}

const file = (path: string): Pem => ({ kind: 'file', path: resolve(path) });

function trusting(name: string, roots: FixedRoots, crl?: Pem): Secret {
  return { kind: 'validationContext', name, trust: { roots, ...(crl && { crl }) } };
}

/** Files are read again for each connection, so these values never change. */
function fileSecret(name: string): Secret | undefined {
  if (name === 'file-root:system') return trusting(name, { kind: 'system' });
  const roots = /^file-root:([^~]+)$/.exec(name)?.[1];
  if (roots) return trusting(name, file(roots));
  const [, chain, key] = /^file-cert:([^~]+)~([^~]+)$/.exec(name) ?? [];
  if (!chain || !key) return undefined;
  return { kind: 'certificate', name, pair: { kind: 'pem', chain: file(chain), key: file(key) } };
}

export class AgentSecrets {
  /** The last that were issued. Their roots hold even once the certificate has expired. */
  private credentials: Credentials | undefined;
  private isWanted = false;
  private own: Secret | undefined;
  private roots: { readonly plain: Secret; readonly revocable: Secret } | undefined;

  constructor(
    private readonly identity: Identity<Credentials>,
    /** The revocation lists of a plugged-in authority, which may come and go. */
    private readonly crlFile: string,
  ) {
    identity.onChange(() => this.update());
  }

  subscribe(name: string, subscriber: Subscriber<Secret>): Subscription<Secret> {
    if (name === 'default') return this.follow(name, subscriber, () => this.currentOwn());
    if (name === 'ROOTCA') return this.follow(name, subscriber, () => this.currentRoots());
    const value = fileSecret(name);
    if (!value) {
      const problem = `Secret ${quote(name)} is none that Istio's agent would serve`;
      return failedSubscription(name, new XdsError('RESOURCE_NOT_FOUND', problem));
    }
    const state = { name, value, error: undefined };
    return { ...state, covered: () => [state], cancel: () => undefined };
  }

  private currentOwn(): Secret | undefined {
    return this.identity.current() instanceof XdsError ? undefined : this.own;
  }

  private currentRoots(): Secret | undefined {
    return existsSync(this.crlFile) ? this.roots?.revocable : this.roots?.plain;
  }

  private update(): void {
    const current = this.identity.current();
    if (current instanceof XdsError || current === this.credentials) return;
    const [chain, key, roots] = [current.chain, current.key, current.roots].map((text): Pem => ({
      kind: 'inline',
      text,
    })) as [Pem, Pem, Pem];
    this.own = { kind: 'certificate', name: 'default', pair: { kind: 'pem', chain, key } };
    // Unchanged roots keep their value, and with it the last good revocation list.
    if (current.roots.fingerprint !== this.credentials?.roots.fingerprint) {
      this.roots = {
        plain: trusting('ROOTCA', roots),
        revocable: trusting('ROOTCA', roots, file(this.crlFile)),
      };
    }
    this.credentials = current;
  }

  private follow(
    name: string,
    subscriber: Subscriber<Secret>,
    read: () => Secret | undefined,
  ): Subscription<Secret> {
    const { identity } = this;
    // A resource that names a secret shows that istiod is up, so no backoff need be sat out.
    if (!this.isWanted && !this.credentials) identity.renewSoon();
    this.isWanted = true;
    const subscription: Subscription<Secret> = {
      name,
      get value() {
        return read();
      },
      /** A connection waits for an attempt that is under way, and fails between attempts. */
      get error() {
        const current = identity.current();
        return current instanceof XdsError && !identity.isAsking ? current : undefined;
      },
      covered: () => [subscription],
      cancel: identity.onChange(() =>
        subscriber.changed(subscription.value ? 'update' : 'error', subscription),
      ),
    };
    return subscription;
  }
}
