import { messageOf, XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import { MIB, readRegularFile } from '../../util/text-file';
import * as wire from '../../wire/tls';
import type { Secret, SecretData } from '../model/secret';
import type { Validation } from '../validation';
import { validateCertificate, validatePem } from './tls-secrets';
import { validatePart } from './tls-trust';

export function validateSecret(bytes: Uint8Array, check: Validation): Secret {
  const { name, tlsCertificate, validationContext, genericSecret } = check.decode(
    wire.Secret,
    bytes,
  );
  const scope = check.context.tls;
  if (tlsCertificate) {
    const pair = check.within('tls_certificate', () => validateCertificate(tlsCertificate, check));
    return { kind: 'certificate', name, pair };
  }
  if (validationContext) {
    const trust = check.within('validation_context', () =>
      validatePart(validationContext, scope, check),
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
    throw new XdsError('FILE_UNUSABLE', `The secret's file ${quote(path)} ${messageOf(cause)}`, {
      cause,
    });
  }
}
