// This workload's certificate, as Linkerd's identity controller issues it.
import type { TlsMaterial } from '../../security/certificates';
import { Identity as RenewedIdentity, type Issuer } from '../../security/identity';
import { createRequest, type SigningRequest } from '../../security/identity/request';
import { verify } from '../../security/identity/verify';
import type { IdentityConfig } from '../config';
import type { Environment } from '../../util/environment';
import { type Certifier, certify, linkerdContexts, parseAnchors } from './certify';
import { otherHolder } from './names';

export type Credentials = TlsMaterial;
export type Identity = RenewedIdentity<Credentials>;

/** The share of a certificate's remaining life after which the next is asked for. */
const RENEW_AFTER = 0.7;

/** As in Linkerd's proxy, one key serves for every certificate of a process. */
export function createIdentity(
  settings: IdentityConfig,
  controller: () => Certifier,
  env: Environment,
): Identity {
  const { name, minRefreshMs, maxRefreshMs } = settings;
  const anchors = parseAnchors(settings.trustAnchors);
  let request: SigningRequest | undefined;
  const issuer: Issuer<Credentials> = {
    name,
    description: 'the identity controller',
    maxRetryMs: minRefreshMs,
    async issue() {
      const { key, csr } = (request ??= createRequest('DNS', name));
      const own = verify(await certify(controller(), settings, csr), {
        key,
        anchors: anchors.certificates,
        otherHolder: certificate => otherHolder(certificate, { kind: 'dns', name }),
      });
      const { context, options } = linkerdContexts().get(own, anchors);
      const material = { context, options, checksNames: false, checkPeer: () => undefined };
      const credentials = Object.defineProperty(material, 'options', { enumerable: false });
      return { credentials, expiresAt: own.expiresAt };
    },
    renewalDelayMs: remainingMs =>
      Math.max(Math.min(RENEW_AFTER * remainingMs, maxRefreshMs), minRefreshMs),
  };
  return new RenewedIdentity(issuer, env);
}
