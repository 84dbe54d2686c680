/** The server extension's routes, and the shapes of their replies. Unknown sizes are null. */
import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';

export type Bytes = number | null;
export type PartKey =
  'allocated' | 'cached' | 'overhead' | 'other_processes' | 'driver' | 'unattributed' | 'free';

export interface ICard extends Record<PartKey, Bytes> {
  index: number | null;
  nvml_index: number | null;
  uuid: string | null;
  name: string;
  total: Bytes;
  notes: string[];
  timeline: [secondsAgo: number, used: number][];
  /** False where all of the kernel's memory stands as `overhead`. */
  is_split?: boolean;
}

/** What is optional here and below is missing from an older server's reply. */
export interface IKernelSummary {
  id: string;
  busy?: boolean;
  closed?: boolean;
  idle_seconds?: number;
  path?: string | null;
  /** It changes at a restart, as the id does not. */
  process?: number | null;
  reserved?: number;
  parked?: number;
  requests?: string[];
}

export interface IProcess {
  pid: number;
  uuid: string;
  nvml_index: number;
  bytes: Bytes;
  kind: 'kernel' | 'orphan' | 'other';
  notebook: string | null;
  name: string | null;
  command: string | null;
  user: string | null;
  mine: boolean;
  started: number | null;
  kept_by: number[];
  note: string | null;
  kernel: IKernelSummary | null;
  started_by_kernel?: string | null;
}

export interface ICell {
  count: number | null;
  cell_id: string | null;
  title: string;
  ok: boolean;
  devices: { index: number; allocated_delta: number; peak: Bytes }[];
}

export interface IHolder {
  path: string;
  description: string;
  advice: string;
  bytes: number;
  fix: string | null;
  frees: Bytes;
  origin: number | null;
  shared_with: string[];
  device?: number;
}

export interface IDiagnosis {
  cell: number | null;
  summary: string;
  remedy: string;
  code: string | null;
}

export interface IKernelState extends IKernelSummary {
  status: 'loaded' | 'unloaded' | 'remote';
  pid: number | null;
  bytes: Bytes;
  why_unknown?: string | null;
  is_newer: boolean;
  notice: string | null;
  cells: ICell[];
  warning: { kind: string; headline: string; notes: string[] } | null;
  revision: number | null;
  holders: { revision: number; holders: IHolder[]; unexplained: number; complete?: boolean } | null;
  diagnosis?: IDiagnosis | null;
  has_kept?: boolean | null;
}

export interface IOverview {
  problem: string | null;
  notes?: string[];
  cards: ICard[];
  kernels?: IKernelSummary[];
  processes: IProcess[];
  kernel: IKernelState | null;
}

export interface IReleased {
  detached?: { pid: number; command: string; in_kernels_group: boolean }[];
  holding: { pid: number; bytes: Bytes }[];
}

export class Server {
  constructor(private readonly settings: ServerConnection.ISettings) {}

  overview(kernel?: string): Promise<IOverview> {
    const query = URLExt.objectToQueryString({ no_track_activity: 1, kernel: kernel ?? '' });
    return this.request('state', query);
  }

  endDescendants(kernel: string): Promise<IReleased> {
    return this.request('release', '', { kernel });
  }

  kill({ pid, started }: IProcess): Promise<{ freed: Bytes }> {
    return this.request('kill', '', { pid, started });
  }

  private async request<T>(route: string, query: string, body?: object): Promise<T> {
    const url = URLExt.join(this.settings.baseUrl, 'gpumem', route) + query;
    const init = body ? { method: 'POST', body: JSON.stringify(body) } : {};
    const response = await ServerConnection.makeRequest(url, init, this.settings);
    if (!response.ok) {
      throw await ServerConnection.ResponseError.create(response);
    }
    return (await response.json()) as T;
  }
}

/** The HTTP status of a failed request, or 0 if there was no reply. */
export function statusOf(error: unknown): number {
  return error instanceof ServerConnection.ResponseError ? error.response.status : 0;
}
