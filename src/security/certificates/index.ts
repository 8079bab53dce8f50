import type { CommonTls } from '../../resources/model/tls';
import type { TlsScope } from '../../resources/tls-secrets';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import type { TlsHandle, TlsSide } from './handle';

export class Certificates {
  constructor(
    readonly scope: TlsScope,
    readonly secrets: unknown,
    readonly env: Environment,
  ) {}

  open(_tls: CommonTls, _side: TlsSide): TlsHandle {
    const error = new XdsError('CERTIFICATE_UNAVAILABLE', 'No certificate has been loaded');
    return { ready: () => Promise.resolve(), current: () => error, close: () => undefined };
  }

  close(): void {}
}
