import type { XdsError } from '../../util/errors';
import type { ErrorDump } from './types';

export function dumpError(error: XdsError | undefined): ErrorDump | undefined {
  return error && { code: error.code, stage: error.stage, message: error.message };
}
