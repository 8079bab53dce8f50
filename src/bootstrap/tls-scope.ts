import type { TlsScope } from '../resources/tls/tls-secrets';
import type { Bootstrap } from './index';

/** What the TLS context of a Cluster or a Listener may name. */
export function tlsScopeOf({ certificateProviders, envoy }: Bootstrap): TlsScope {
  return {
    providers: certificateProviders,
    secrets: envoy?.staticSecrets,
    problemWith: secret =>
      envoy?.unreadable.find(({ label, name }) => label === 'Secret' && name === secret)?.problem,
    allowsSds: true,
  };
}
