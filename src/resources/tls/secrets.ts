// Where certificates and keys come from, and which peers are believed.
// No error here quotes what could be one.
import { resolve } from 'node:path';
import { messageOf, XdsError } from '../../util/errors';
import { Secret as SecretText } from '../../util/secret';
import { quote } from '../../util/text';
import { decodeText, MIB, readRegularFile } from '../../util/text-file';
import { readName } from '../../wire/fields';
import { asBuffer, typeNameOf } from '../../wire/scalars';
import * as wire from '../../wire/tls';
import { validateString } from '../matchers';
import type {
  FixedRoots,
  KeyPair,
  Pem,
  PemRoots,
  ProviderConfig,
  ProviderRef,
  SanMatcher,
  SanType,
  Secret,
  SecretData,
  SecretRef,
  SpiffeRoots,
  Trust,
  TrustPart,
} from '../model/tls';
import { validateConfigSource } from '../transports';
import { wrongType } from '../type-url';
import { FieldError, type Validation } from '../validation';
import { parseBundleMap, TRUST_DOMAIN } from './bundle-map';
import { parseAs, parseKeyPair, parseRoots, type PemText } from './pem';

const MAX_REMEMBERED = 100;
const MAX_TRUST_DOMAINS = 1000;
const SPIFFE_VALIDATOR = 'envoy.extensions.transport_sockets.tls.v3.SPIFFECertValidatorConfig';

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

function validatePem(
  field: string,
  source: wire.DataSource | null | undefined,
  check: Validation,
): Pem {
  const { filename, environmentVariable: variable, inlineBytes, inlineString } = source ?? {};
  const local = filename || variable;
  if (local) {
    check.noteUnrepeatable();
    const path = `${field}.${filename ? 'filename' : 'environment_variable'}`;
    const { rules, features } = check.context;
    if (!rules.trustsEveryServer && !features.trusted)
      check.refuse(path, 'needs trusted_xds_server');
    if (looksLikePem(local)) check.reject(path, 'holds PEM text, which goes in inline_string');
    // The path is made absolute, so that the process may change directory between reads.
    if (filename) return { kind: 'file', path: resolve(filename) };
    const text = Object.hasOwn(process.env, local) && process.env[local];
    if (!text) check.reject(path, `names ${quote(local)}, which is not set`);
    return { kind: 'inline', text: new SecretText(text) };
  }
  if (inlineString) return { kind: 'inline', text: new SecretText(inlineString) };
  if (!inlineBytes?.length) check.reject(field, source ? 'is empty' : 'is required');
  try {
    return { kind: 'inline', text: new SecretText(decodeText(asBuffer(inlineBytes))) };
  } catch (error) {
    check.reject(`${field}.inline_bytes`, `must be PEM, but ${messageOf(error)}`);
  }
}

/** Fingerprints of inline PEM that has passed, which many clusters may repeat. */
const sound = new Set<string>();

/** Inline PEM cannot get better, so a resource with bad PEM is NACKed, and the last one kept. */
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
    key += label + pem.text.fingerprint;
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

export function validateProvider(
  field: string,
  { instanceName, certificateName }: { instanceName: string; certificateName: string },
  scope: TlsScope,
  check: Validation,
): ProviderRef {
  if (!scope.providers && !scope.allowsSds) check.refuse(field, 'is not supported here');
  const provider = scope.providers?.get(instanceName);
  if (!provider?.files && !scope.isUnknown) {
    const [path, name] = [`${field}.instance_name`, `is ${quote(instanceName)}`];
    if (!provider)
      check.reject(path, `${name}, which is not in the bootstrap's certificate_providers`);
    const plugin = `whose plugin ${quote(provider.plugin)} is not supported`;
    check.refuse(path, `${name}, ${plugin}; only file_watcher is`);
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
      check.refuse('sds_config', 'is not supported here; use files, or static_resources.secrets');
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

/** The index is the number of `san_type`. */
const SAN_TYPES = [undefined, 'EMAIL', 'DNS', 'URI', 'IP_ADDRESS', 'OTHER_NAME'] as const;

/** Gives undefined if the context says nothing about its peer, as an empty validation context does. */
export function validateTrust(
  message: wire.CommonTlsContext,
  scope: TlsScope,
  check: Validation,
): Trust | undefined {
  const combined = message.combinedValidationContext;
  const parts = combined
    ? check.within('combined_validation_context', () =>
        readParts('default_validation_context', combined.defaultValidationContext, combined),
      )
    : readParts('validation_context', message.validationContext, message);
  const fixed = parts.filter((part): part is TrustPart => !('kind' in part));
  const dynamic = parts.find(part => 'kind' in part);
  if (dynamic) return { roots: { ...dynamic, defaults: fixed }, names: [] };
  const { roots, names } = mergeTrust(fixed);
  if (!roots && names.length === 0) return undefined;
  if (!roots) check.reject('', 'has no trusted_ca, so the peer could not be verified');
  return { roots, names };

  function readParts(
    field: string,
    inline: wire.ValidationContext | null | undefined,
    others: NonNullable<typeof combined> | wire.CommonTlsContext,
  ): (TrustPart | SecretRef)[] {
    const found: (TrustPart | SecretRef)[] = [];
    const provider = others.validationContextCertificateProviderInstance;
    if (provider) {
      const path = 'validation_context_certificate_provider_instance';
      found.push({ roots: validateProvider(path, provider, scope, check) });
    }
    const secret = others.validationContextSdsSecretConfig;
    const isSds = Boolean(secret?.sdsConfig);
    if (inline)
      found.push(check.within(field, () => validatePart(inline, scope, check, { isSds })));
    if (secret) {
      found.push(
        check.within('validation_context_sds_secret_config', () =>
          withSecret(secret, scope, check, ({ validationContext: context }) =>
            check.within('validation_context', () =>
              validatePart(context ?? check.reject('', 'is required'), scope, check),
            ),
          ),
        ),
      );
    }
    return found;
  }
}

/** Envoy merges them as protobuf does: the last roots and the last revocations win, and lists are joined. */
export function mergeTrust(parts: readonly TrustPart[]): {
  roots: FixedRoots | undefined;
  names: readonly SanMatcher[];
} {
  for (const { unsupported } of parts) if (unsupported) throw new Error(unsupported);
  const typed = parts.flatMap(part => part.typed ?? []);
  const names = typed.length > 0 ? typed : parts.flatMap(part => part.plain ?? []);
  const spiffe = parts.findLast(part => part.roots?.kind === 'spiffe')?.roots;
  const roots = spiffe ?? parts.findLast(part => part.roots)?.roots;
  const crl = parts.findLast(part => part.crl)?.crl;
  if (crl) return { roots: withRevocations(roots, crl), names };
  if (!spiffe) return { roots, names };
  // The SPIFFE validator replaces any trusted_ca, and matches only URIs. Where there are only other
  // matchers Envoy would accept any name, so they are kept.
  const uris = names.flatMap((name): SanMatcher | [] =>
    (name.type ?? 'URI') === 'URI' ? { ...name, type: 'URI' } : [],
  );
  return { roots: spiffe, names: uris.length > 0 ? uris : names };
}

/** Equal parts give the same object, by which the parsed roots and the last good list are kept. */
const revocable = new WeakMap<Pem, { readonly plain: Pem; readonly roots: PemRoots }>();

function withRevocations(plain: FixedRoots | undefined, crl: Pem): PemRoots {
  if (plain?.kind !== 'file' && plain?.kind !== 'inline') {
    throw new Error(
      "validation_context.crl needs a trusted_ca, and cannot go with the system's roots or the SPIFFE validator",
    );
  }
  const known = revocable.get(crl);
  if (known?.plain === plain) return known.roots;
  const roots = { ...plain, crl };
  revocable.set(crl, { plain, roots });
  return roots;
}

function validatePart(
  message: wire.ValidationContext,
  scope: TlsScope,
  check: Validation,
  { isSds = false } = {},
): TrustPart {
  // Lists apply only to roots that come by SDS, which a management server's own never do.
  if (message.crl && !isSds) check.refuse('crl');
  if (message.requireSignedCertificateTimestamp?.value) {
    check.refuse('require_signed_certificate_timestamp');
  }
  if (message.maxVerifyDepth) check.refuse('max_verify_depth');
  if (message.allowExpiredCertificate) check.refuse('allow_expired_certificate');
  if (Number(message.trustChainVerification) !== 0) {
    check.refuse('trust_chain_verification', 'must be VERIFY_TRUST_CHAIN');
  }
  return {
    roots: validateRoots(message, scope, check),
    ...(message.crl && { crl: validatePem('crl', message.crl, check) }),
    typed: check.each('match_typed_subject_alt_names', message.matchTypedSubjectAltNames, item =>
      validateSanMatcher(item, check),
    ),
    plain: check.each('match_subject_alt_names', message.matchSubjectAltNames, item => ({
      matcher: validateString(item, check),
    })),
  };
}

function validateRoots(
  message: wire.ValidationContext,
  scope: TlsScope,
  check: Validation,
): FixedRoots | undefined {
  const validator = message.customValidatorConfig;
  if (validator) {
    // The link to a management server has no place to check a peer's trust domain.
    if (!scope.allowsSds) check.refuse('custom_validator_config', 'is not supported here');
    return check.within('custom_validator_config.typed_config', () => {
      const any = validator.typedConfig ?? check.reject('', 'is required');
      if (typeNameOf(any.type_url) === SPIFFE_VALIDATOR) return validateSpiffe(any.value, check);
      check.refuse('', wrongType(any.type_url, 'which is not supported'));
    });
  }
  const provider = message.caCertificateProviderInstance;
  if (provider) return validateProvider('ca_certificate_provider_instance', provider, scope, check);
  if (!message.trustedCa) return message.systemRootCerts ? { kind: 'system' } : undefined;
  const roots = validatePem('trusted_ca', message.trustedCa, check);
  checkInline({ trusted_ca: roots }, check, parseRoots);
  return roots;
}

function validateSpiffe(bytes: Uint8Array, check: Validation): SpiffeRoots {
  const { trustDomains, trustBundles } = check.decode(wire.SPIFFECertValidatorConfig, bytes);
  if (trustBundles) {
    if (trustDomains.length > 0) check.skip('trust_domains');
    const bundleMap = validatePem('trust_bundles', trustBundles, check);
    checkInline({ trust_bundles: bundleMap }, check, text => parseAs(text, parseBundleMap));
    return { kind: 'spiffe', bundleMap };
  }
  if (trustDomains.length === 0) check.reject('', 'needs trust_domains or trust_bundles');
  if (trustDomains.length > MAX_TRUST_DOMAINS) {
    check.refuse('trust_domains', `is over the limit of ${MAX_TRUST_DOMAINS} entries`);
  }
  const names = new Set<string>();
  const domains = check.each('trust_domains', trustDomains, entry => {
    const { name, trustBundle, workloadTrustDomain } = entry;
    if (!TRUST_DOMAIN.test(name)) {
      check.reject('name', `is ${quote(name)}, which is not a trust domain's name`);
    }
    const roots = validatePem('trust_bundle', trustBundle, check);
    checkInline({ trust_bundle: roots }, check, parseRoots);
    // Such an entry is for the connections that an Envoy filter has marked, and here none is.
    if (workloadTrustDomain) {
      check.skip('workload_trust_domain');
      return [];
    }
    if (names.has(name)) check.reject('name', `repeats ${quote(name)}`);
    names.add(name);
    return { name, roots };
  });
  return { kind: 'spiffe', domains: domains.flat() };
}

export function validateSanMatcher(
  message: wire.SanMatcher,
  check: Validation,
): SanMatcher & { type: SanType } {
  const { sanType, oid, matcher: condition } = message;
  const type = SAN_TYPES[sanType];
  if (!type) check.reject('san_type', 'must be EMAIL, DNS, URI, IP_ADDRESS or OTHER_NAME');
  if (!condition) check.reject('matcher', 'is required');
  const matcher = check.within('matcher', () => validateString(condition, check));
  if (type !== 'OTHER_NAME') return { type, matcher };
  if (oid.length > 1000 || !/^[0-2](\.(0|[1-9]\d*))+$/.test(oid)) {
    check.reject('oid', 'must be an object identifier, such as 1.3.6.1.4.1.311.20.2.3');
  }
  return { type, oid, matcher };
}

/**
 * A validation context with a setting that we lack is accepted, and believes nobody. Keeping the
 * last one would go on trusting the peers that the new one, with its CRL or its pins, may refuse.
 */
export function validateSecret(bytes: Uint8Array, check: Validation): Secret {
  const read = (): Secret => readSecret(check.decode(wire.Secret, bytes), check);
  const { value, problem } = check.containUnsupported(read);
  if (problem === undefined) return value;
  if (!problem.startsWith('validation_context')) throw new FieldError(problem);
  const trust = { roots: undefined, unsupported: problem };
  return { kind: 'validationContext', name: readName(bytes), trust };
}

function readSecret(message: wire.Secret, check: Validation): Secret {
  const { name, tlsCertificate, validationContext, genericSecret } = message;
  const scope = check.context.tls;
  if (tlsCertificate) {
    const pair = check.within('tls_certificate', () => validateCertificate(tlsCertificate, check));
    return { kind: 'certificate', name, pair };
  }
  if (validationContext) {
    const trust = check.within('validation_context', () =>
      validatePart(validationContext, scope, check, { isSds: true }),
    );
    return { kind: 'validationContext', name, trust };
  }
  if (!genericSecret)
    check.reject('', 'needs a tls_certificate, validation_context or generic_secret');
  return check.within('generic_secret', () => {
    const entries = Object.entries(genericSecret.secrets);
    const single = genericSecret.secret;
    if (!single === (entries.length === 0)) check.reject('', 'must have either secret or secrets');
    return {
      kind: 'generic',
      name,
      secret: single ? validateData('secret', single, check) : undefined,
      secrets: new Map(
        entries.map(([key, data]) => [key, validateData(`secrets[${quote(key)}]`, data, check)]),
      ),
    };
  });
}

function validateData(field: string, source: wire.DataSource, check: Validation): SecretData {
  const hide = (bytes: () => Buffer): SecretData => ({ bytes, text: () => bytes().toString() });
  if (source.inlineBytes?.length) {
    const copy = new Uint8Array(source.inlineBytes);
    return hide(() => Buffer.from(copy));
  }
  const data = validatePem(field, source, check);
  return hide(() => (data.kind === 'file' ? readFile(data.path) : Buffer.from(data.text.reveal())));
}

function readFile(path: string): Buffer {
  try {
    return readRegularFile(path, 16 * MIB);
  } catch (cause) {
    const problem = `The secret's file ${quote(path)} ${messageOf(cause)}`;
    throw new XdsError('FILE_UNUSABLE', problem, { cause });
  }
}
