"""Renders calibration boards through a known lens, with OpenCV's camera model."""

import cv2
import numpy as np

from rtfuse.calibration.board import Board

BOARD = Board("chessboard", 4, 6, 0.055)


def generate_poses(count):
    rng = np.random.default_rng(2)
    return rng.uniform((-0.45, -0.45, -0.3, -0.2, -0.08, 0.85), (0.45, 0.45, 0.3, 0.2, 0.08, 1.3), (count, 6))


def _get_camera_matrix(lens):
    (fx, fy), (cx, cy) = lens.focal_px, lens.centre_px
    return np.array([[-fx if lens.mirrored else fx, 0, cx], [0, fy, cy], [0, 0, 1]])


def project_board(board, lens, pose):
    points = np.pad(board.get_grid_points() * board.spacing_m, ((0, 0), (0, 1)))
    return cv2.projectPoints(points, pose[:3], pose[3:], _get_camera_matrix(lens), np.array(lens.distortion))[
        0
    ][:, 0]


def render_board(board, lens, size, pose):
    spacing_px, margin = 80, 3
    origin = board.get_grid_points().min(axis=0) - margin
    width, height = ((np.ptp(board.get_grid_points(), axis=0) + 2 * margin) * spacing_px).astype(int)
    sheet = np.full((height, width), 220, np.uint8)
    if board.pattern == "chessboard":
        squares = np.indices((board.rows + 1, board.columns + 1)).sum(axis=0) % 2 * 190 + 30
        edge = (margin - 1) * spacing_px
        sheet[edge:-edge, edge:-edge] = np.kron(squares, np.ones((spacing_px, spacing_px)))
    else:
        for centre in ((board.get_grid_points() - origin) * spacing_px - 0.5) * 2:
            cv2.circle(sheet, centre.astype(int).tolist(), spacing_px * 2 // 5 + 8, 30, -1, shift=1)
    pixels = np.indices(size, np.float32).T.reshape(-1, 1, 2)
    rays = cv2.undistortPoints(pixels, _get_camera_matrix(lens), np.array(lens.distortion))
    plane = np.column_stack([cv2.Rodrigues(pose[:3])[0][:, :2] * board.spacing_m, pose[3:]])
    sheet_points = (cv2.perspectiveTransform(rays, np.linalg.inv(plane)) - origin) * spacing_px - 0.5
    blurred = cv2.GaussianBlur(sheet, (0, 0), 0.6 * spacing_px * pose[5] / board.spacing_m / lens.focal_px[0])
    positions = sheet_points.reshape(*size[::-1], 2).astype(np.float32)
    return cv2.remap(blurred, positions, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
