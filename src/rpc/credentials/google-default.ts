import { status } from '@grpc/grpc-js';
import { messageOf } from '../../util/errors';
import { type Header, TokenError, type TokenSource } from './token-source';

/** The little that we use of `google-auth-library`. */
interface Library {
  GoogleAuth: new (options: { scopes: string }) => GoogleAuth;
}

interface GoogleAuth {
  /** A plain object up to version 9, and a `Headers` from version 10. */
  getRequestHeaders(): Promise<Record<string, string> | Iterable<Header>>;
}

const SCOPE = 'https://www.googleapis.com/auth/cloud-platform';

function loadLibrary(): Library {
  try {
    // Bundlers let a missing package pass only if its `require` is directly inside a `try`.
    return require('google-auth-library') as Library;
  } catch (cause) {
    const problem = messageOf(cause).split('\n', 1).join('');
    throw new Error(
      `google_default needs a package that could not be loaded (${problem}): run \`npm install google-auth-library\``,
      { cause },
    );
  }
}

/** Google's Application Default Credentials. The library finds, caches and renews the token. */
export class GoogleDefault implements TokenSource {
  private readonly auth = new (loadLibrary().GoogleAuth)({ scopes: SCOPE });

  async headers(): Promise<Header[]> {
    try {
      const headers = await this.auth.getRequestHeaders();
      return Symbol.iterator in headers ? [...headers] : Object.entries(headers);
    } catch (error) {
      // Only the message: the error also holds the request, with the secrets that it carried.
      throw new TokenError(status.UNAVAILABLE, `google_default has no token: ${messageOf(error)}`);
    }
  }
}
