import { createFilterTable } from '../../filters';
import { policies } from '../../lb/policies';
import { type Profile, RULES, type Rules } from '../../resources/profile';
import type { ValidationContext } from '../../resources/validation';
import { isBinary, MAX_FILE_BYTES, parseBinary, parseText } from '../../sources/file/format';
import { DocumentError } from '../../util/document';
import { messageOf } from '../../util/errors';
import { readRegularFile } from '../../util/text-file';
import type { Terminal } from '../terminal';
import { checkBootstrap, isBootstrap } from './bootstrap';
import { Report } from './report';
import { ResourceChecker } from './resources';

export interface ValidateOptions {
  readonly profile?: Profile;
  readonly serverTemplate?: string;
  readonly skipFilter?: readonly string[];
  readonly json?: boolean;
}

/** Reads the given files and no others, and opens no connection. True if none has an error. */
export function validateFiles(
  files: readonly string[],
  options: ValidateOptions,
  terminal: Terminal,
): boolean {
  const context: ValidationContext = {
    rules: RULES[options.profile ?? 'envoy'],
    features: {
      ignoreResourceDeletion: false,
      failOnDataErrors: false,
      resourceTimerIsTransient: false,
      trusted: true,
    },
    server: undefined,
    isOffline: true,
    tls: { allowsSds: true, isUnknown: true },
    policies,
    serverListenerTemplate: options.serverTemplate,
    filters: createFilterTable(options.skipFilter),
  };
  const summaries: object[] = [];
  let passed = true;
  for (const file of files) {
    const report = new Report();
    try {
      checkFile(file, report, context, RULES[options.profile ?? 'grpc']);
    } catch (error) {
      report.errors.add(
        error instanceof DocumentError ? `the file ${error.message}` : messageOf(error),
      );
    }
    if (options.json) summaries.push(report.summarize(file));
    else for (const line of report.format(file)) terminal.line(line);
    passed &&= report.errors.size === 0;
  }
  if (options.json) terminal.json({ ok: passed, files: summaries });
  return passed;
}

function checkFile(
  file: string,
  report: Report,
  context: ValidationContext,
  serverRules: Rules,
): void {
  const bytes = readRegularFile(file, MAX_FILE_BYTES);
  const checker = new ResourceChecker(report, context, serverRules);
  if (isBinary(file)) return checker.checkBinary(parseBinary(bytes));
  const document = parseText(file, bytes);
  if (isBootstrap(document)) checkBootstrap(file, document, report, context);
  else checker.checkDocument(document);
}
