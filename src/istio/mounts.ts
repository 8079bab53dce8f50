// Where a pod has the files that Istio's agent reads. `auto` looks here before it loads the rest.
import { existsSync } from 'node:fs';
import { resolve } from 'node:path';

export type Variables = Readonly<Record<string, string | undefined>>;

/** The agent finds its files under its working directory, which for us this variable names. */
export const ROOT_VARIABLE = 'XDS_MESH_ISTIO_ROOT';

export function mountsOf(env: Variables) {
  const at = (path: string): string => resolve(env[ROOT_VARIABLE] || '/', path);
  return {
    token: at('var/run/secrets/tokens/istio-token'),
    roots: at('var/run/secrets/istio/root-cert.pem'),
    crl: at('var/run/secrets/istio/crl/ca-crl.pem'),
    labels: at('etc/istio/pod/labels'),
    annotations: at('etc/istio/pod/annotations'),
    resolver: at('etc/resolv.conf'),
  };
}

export type Mounts = ReturnType<typeof mountsOf>;

/** One mount is enough, so that a pod that lacks another is told which. */
export function hasMounts(env: Variables): boolean {
  const { token, roots, labels, annotations } = mountsOf(env);
  return Boolean(env[ROOT_VARIABLE]) || [token, roots, labels, annotations].some(existsSync);
}
