// Where certificates and keys come from. No error here quotes what could be one.
import { resolve } from 'node:path';
import { messageOf } from '../../util/errors';
import { Secret } from '../../util/secret';
import { quote } from '../../util/text';
import { decodeText } from '../../util/text-file';
import { asBuffer } from '../../wire/scalars';
import * as wire from '../../wire/tls';
import { validateConfigSource } from '../config-source';
import type { KeyPair, Pem, ProviderConfig, ProviderRef, SecretRef } from '../model/tls';
import type { Validation } from '../validation';
import { parseKeyPair, parseRoots, type PemText } from './pem';

const MAX_REMEMBERED = 100;

/** What a TLS context may refer to by name. */
export interface TlsScope {
  /** The bootstrap's static secrets, as encoded Secret messages. */
  readonly secrets?: ReadonlyMap<string, Uint8Array>;
  /** Why a secret that the bootstrap lists is not among them. */
  readonly problemWith?: (secret: string) => string | undefined;
  /** The certificate providers that can be used here. */
  readonly providers?: ReadonlyMap<string, ProviderConfig>;
  readonly allowsSds?: boolean;
  /** A resource is checked apart from its bootstrap, so any provider or static secret may exist. */
  readonly isUnknown?: boolean;
}

/** Paths appear in errors, so a key pasted in place of one must stop before it gets that far. */
export function looksLikePem(path: string): boolean {
  return /-----BEGIN|^LS0tLS1CRUdJT|\n.|^M[C-I][A-Za-z\d+/]{60,}={0,2}\s*$/.test(path);
}

export function validatePem(
  field: string,
  source: wire.DataSource | null | undefined,
  check: Validation,
): Pem {
  const { filename, environmentVariable: variable, inlineBytes, inlineString } = source ?? {};
  const local = filename || variable;
  if (local) {
    const path = `${field}.${filename ? 'filename' : 'environment_variable'}`;
    const { rules, features } = check.context;
    if (!rules.trustsEveryServer && !features.trusted)
      check.reject(path, 'needs trusted_xds_server');
    if (looksLikePem(local)) check.reject(path, 'holds PEM text, which goes in inline_string');
    // Absolute, so that the process may change directory between reads.
    if (filename) return { kind: 'file', path: resolve(filename) };
    const text = Object.hasOwn(process.env, local) && process.env[local];
    if (!text) check.reject(path, `names ${quote(local)}, which is not set`);
    return { kind: 'inline', text: new Secret(text) };
  }
  if (inlineString) return { kind: 'inline', text: new Secret(inlineString) };
  if (!inlineBytes?.length) check.reject(field, source ? 'is empty' : 'is required');
  try {
    return { kind: 'inline', text: new Secret(decodeText(asBuffer(inlineBytes))) };
  } catch (error) {
    check.reject(`${field}.inline_bytes`, `must be PEM, but ${messageOf(error)}`);
  }
}

/** Fingerprints of inline PEM that has passed, which many clusters may repeat. */
const sound = new Set<string>();

/**
 * Inline PEM can't get better, so a resource with bad PEM is rejected and the last good one kept.
 */
function checkInline(
  pems: Record<string, Pem>,
  check: Validation,
  parse: (...texts: PemText[]) => unknown,
): void {
  const texts: PemText[] = [];
  let key = '';
  for (const [label, pem] of Object.entries(pems)) {
    if (pem.kind === 'file') return;
    texts.push({ label, text: pem.text.reveal() });
    key += pem.text.fingerprint;
  }
  // A management server's certificates are checked on connecting.
  if (!check.context.tls.allowsSds || sound.has(key)) return;
  try {
    parse(...texts);
  } catch (error) {
    const [, field = '', problem = ''] = /^(\S+) (.*)/s.exec(messageOf(error)) ?? [];
    check.reject(field, problem);
  }
  if (sound.size >= MAX_REMEMBERED) sound.clear();
  sound.add(key);
}

export function validateCertificate(message: wire.TlsCertificate, check: Validation): KeyPair {
  const chain = validatePem('certificate_chain', message.certificateChain, check);
  const key = validatePem('private_key', message.privateKey, check);
  checkInline({ certificate_chain: chain, private_key: key }, check, parseKeyPair);
  return { kind: 'pem', chain, key };
}

export function validateTrustedCa(source: wire.DataSource, check: Validation): Pem {
  const roots = validatePem('trusted_ca', source, check);
  checkInline({ trusted_ca: roots }, check, parseRoots);
  return roots;
}

export function validateProvider(
  field: string,
  { instanceName, certificateName }: { instanceName: string; certificateName: string },
  scope: TlsScope,
  check: Validation,
): ProviderRef {
  if (!scope.providers && !scope.allowsSds) check.reject(field, 'is not supported here');
  const provider = scope.providers?.get(instanceName);
  if (!provider?.files && !scope.isUnknown) {
    const why = provider
      ? `whose plugin ${quote(provider.plugin)} is not supported; only file_watcher is`
      : "which is not in the bootstrap's certificate_providers";
    const problem = `is ${quote(instanceName)}, ${why}`;
    check.reject(`${field}.instance_name`, problem);
  }
  return { kind: 'provider', instance: instanceName, certificate: certificateName };
}

/** Runs `read` on the static secret that `reference` names, unless it is to come by SDS. */
export function withSecret<T>(
  { name, sdsConfig }: wire.SdsSecretConfig,
  scope: TlsScope,
  check: Validation,
  read: (secret: wire.Secret) => T,
): T | SecretRef {
  if (sdsConfig) {
    if (!scope.allowsSds) {
      check.reject('sds_config', 'is not supported here; use files, or static_resources.secrets');
    }
    const source = validateConfigSource('sds_config', sdsConfig, check);
    return { kind: 'sds', name: check.name('name', name), source };
  }
  if (scope.isUnknown) return { kind: 'sds', name: check.name('name', name), source: undefined };
  const bytes = scope.secrets?.get(name);
  if (!bytes) {
    const problem = scope.problemWith?.(name);
    const why = problem ? `is invalid: ${problem}` : 'is not in static_resources.secrets';
    check.reject('name', `is ${quote(name)}, which ${why}`);
  }
  return check.within(`secrets[${quote(name)}]`, () => read(check.decode(wire.Secret, bytes)));
}
